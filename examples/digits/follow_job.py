"""Prints the job's progress, and the final model's result on the sites' data."""

from settings import ACCESS, JOB

from fedscaffold import Coordinator

with Coordinator(**ACCESS) as coordinator:
    job = coordinator.job(JOB)
    for summary in job.watch():
        if summary.number % 25 == 0:
            print(f"round {summary.number} counted {', '.join(summary.counted)}")
    final = job.evaluations()[-1]
    print(f"model {final.model}: loss {final.loss:.6f}, accuracy {final.metrics['accuracy']:.1%}")
