"""SCAFFOLD, FedAvg and pooled training on Fashion-MNIST: python benchmarks/fashion_mnist

Each finished run is added to the results file, and the runs that it holds are skipped.
"""

import argparse
import dataclasses
import gc
import json
import time
import warnings
from fnmatch import fnmatchcase
from pathlib import Path

import report
import torch
from example import task
from run import run
from settings import SETTINGS

from fedscaffold_service import LocalService


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=task.DEBIAN_DIRECTORY)
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results.jsonl"))
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns such as '*/private'")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rounds", type=int, help="in place of each setting's own")
    parser.add_argument("--compression", choices=["bfloat16", "int8"], help="of the uploads")
    parser.add_argument("--plot", type=Path, help="where to draw the results")
    args = parser.parse_args()
    settings = [s for s in SETTINGS if any(fnmatchcase(s.name, only) for only in args.only)]
    if not settings:
        parser.error(f"--only matches none of {', '.join(setting.name for setting in SETTINGS)}")
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Full backward hook|Secure RNG|Optimal order")
    data = task.read(args.data, "train"), task.read(args.data, "t10k")
    done = [row["run"] for row in report.read(args.results)]
    with LocalService() as service:
        for setting in settings:
            setting = dataclasses.replace(setting, rounds=args.rounds or setting.rounds)
            for seed in range(args.seeds):
                key = dataclasses.asdict(setting) | {"compression": args.compression, "seed": seed}
                if key in done:
                    continue
                gc.collect()  # Opacus keeps the last run's data in reference cycles
                started = time.process_time()
                result = run(setting, seed, data, service.address, args.compression)
                result["cpu_seconds"] = round(time.process_time() - started)
                with args.results.open("a") as file:
                    file.write(json.dumps({"run": key} | result) + "\n")
                print(setting.name, f"seed {seed}", result, flush=True)
    rows = report.read(args.results)
    print(report.table(rows))
    if args.plot:
        report.plot(rows, args.plot)


if __name__ == "__main__":
    main()
