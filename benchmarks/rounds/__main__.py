import argparse
import json
import os
import platform
from dataclasses import asdict
from pathlib import Path

from benchmarks.rounds import report
from benchmarks.rounds.plan import GROUPS
from benchmarks.rounds.systems import SYSTEMS


def main() -> None:
    parser = argparse.ArgumentParser(description="Times whole rounds, beside our peers'.")
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--out", type=Path, default=Path("bench-results"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    results: report.Results = {}
    machine = {"cores": os.cpu_count(), "python": platform.python_version()}
    for title, runs in (GROUPS[name] for name in options.only):
        for run in runs:
            measured = SYSTEMS[run.system](run.workload)
            print(f"{title}: {run.label}: {measured.round_seconds:.3g} s", flush=True)
            found = {"label": run.label, **asdict(measured), "workload": asdict(run.workload)}
            results.setdefault(title, []).append(found)
            text = json.dumps({"machine": machine, "results": results}, indent=1)
            (options.out / "rounds.json").write_text(text + "\n")
    print(*report.table(results), sep="\n")
    report.plot(results, options.out / "rounds.png")
    print(f"\nThe JSON and the plot are in {options.out}/")


main()
