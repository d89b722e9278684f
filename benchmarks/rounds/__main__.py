import argparse
import json
import os
import platform
import re
import sys
import traceback
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.rounds import report
from benchmarks.rounds.plan import GROUPS, quick
from benchmarks.rounds.systems import SYSTEMS


def _machine() -> dict[str, object]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": os.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "python": platform.python_version(),
        **{package: version(package) for package in ("fedscaffold", "flwr", "grpcio", "numpy")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Times whole rounds, beside our peers'.")
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--out", type=Path, default=Path("bench-results"))
    parser.add_argument(
        "--quick", action="store_true", help="only the main runs, each with fewer rounds"
    )
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    results: report.Results = {}
    machine, failed = _machine(), []
    for title, runs in (GROUPS[name] for name in options.only):
        for run in quick(runs) if options.quick else runs:
            try:
                measured = SYSTEMS[run.system](run.workload)
            except Exception:  # the other runs are still worth having
                traceback.print_exc()
                failed.append(f"{title}: {run.label}")
                continue
            print(f"{title}: {run.label}: {measured.round_seconds:.3g} s", flush=True)
            found = {"label": run.label, **asdict(measured), "workload": asdict(run.workload)}
            results.setdefault(title, []).append(found)
            text = json.dumps({"machine": machine, "results": results}, indent=1)
            (options.out / "rounds.json").write_text(text + "\n")
    print("", *report.comparisons(results), "", *report.table(results), sep="\n")
    report.plot(results, options.out / "rounds.png")
    print(f"\nThe JSON and the plot are in {options.out}/")
    if failed:
        sys.exit(f"These runs failed: {'; '.join(failed)}")


main()
