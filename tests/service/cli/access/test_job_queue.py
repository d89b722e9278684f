"""Sites' queues against a model of the service, in which a job works while all its sites run it."""

import random

import pytest

from fedscaffold_service.cli.access.standing.job_queue import JobQueue, SiteJob


def finished_jobs(jobs, arrivals, starting, seconds, chance):
    """`jobs` has each one's sites, and the moment from which it needs them."""
    queues = {site: JobQueue(1, patience=10) for site in arrivals}
    started, work = {site: {} for site in arrivals}, dict.fromkeys(jobs, 0)
    for now in range(seconds):
        for site in chance.sample(sorted(queues), len(queues)):
            if now < arrivals[site]:
                continue
            listed = []
            for name, (sites, since) in jobs.items():
                if site in sites and since <= now and work[name] < 15:
                    absent = {s for s in sites if started.get(s, {}).get(name, now) >= now}
                    work[name] += not absent
                    stalled = bool(absent) and site not in absent
                    listed.append(SiteJob(instance=name, absent=absent - {site}, stalled=stalled))
            running = started[site].keys() & {job.instance for job in listed}
            chosen = queues[site].choose(listed, running, now)
            assert len(chosen) <= 1
            assert running - {job.instance for job in listed if job.stalled} <= chosen
            started[site] = {name: started[site].get(name, now + starting) for name in chosen}
    return {name for name in jobs if work[name] >= 15}


@pytest.mark.parametrize("seed", range(6))
def test_every_job_whose_sites_all_come_is_finished(seed):
    chance = random.Random(seed)
    sites = ["a", "b", "c", "d", "never"]
    jobs = {str(n): (chance.sample(sites, 3), chance.randrange(100)) for n in range(8)}
    arrivals = {site: chance.randrange(150) for site in sites[:4]}
    starting = chance.choice([1, 3, 25])  # the last is longer than the patience
    possible = {name for name, (members, _) in jobs.items() if "never" not in members}
    assert finished_jobs(jobs, arrivals, starting, 1500, chance) == possible


def test_a_failing_job_is_tried_less_and_less_often_and_then_lets_the_next_run():
    queue, jobs = JobQueue(1, patience=60), [SiteJob(instance="old"), SiteJob(instance="new")]
    assert [queue.note_failure(jobs[0], 0) for _ in range(3)] == [1, 2, 4]
    assert (queue.choose(jobs, set(), 3), queue.choose(jobs, set(), 4)) == (set(), {"old"})
    assert [queue.note_failure(jobs[0], 0) for _ in range(9)][-3:] == [512, 600, 600]
    assert queue.choose(jobs, set(), 599) == {"new"}
    assert queue.choose(jobs, {"new"}, 600) == {"new"}
    assert queue.note_failure(SiteJob(instance="old", model=1), 600) == 1


def test_several_jobs_run_at_once_if_asked():
    jobs = [SiteJob(instance=name) for name in "xyz"]
    assert JobQueue(2, patience=60).choose(jobs, set(), 0) == {"x", "y"}
