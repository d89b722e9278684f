"""SCAFFOLD, FedAvg and pooled training on Fashion-MNIST: python benchmarks/fashion_mnist

Each finished run is added to the results file, and the runs that it holds are skipped.
"""

import argparse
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
from settings import SETTINGS, TEST_SEEDS, TUNING_SEEDS
from torch.utils.data import TensorDataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=task.DEBIAN_DIRECTORY)
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results.jsonl"))
    parser.add_argument("--only", nargs="*", default=["*"], help="patterns such as '*/recipe/*'")
    parser.add_argument("--seeds", type=int, default=3, help="how many of the ten")
    parser.add_argument("--rounds", type=int, help="in place of each setting's own")
    parser.add_argument("--tune", action="store_true", help="score on held-out training images")
    parser.add_argument("--plot", type=Path, help="where to draw the results")
    args = parser.parse_args()
    names = [name for only in args.only for name in SETTINGS if fnmatchcase(name, only)]
    if args.only and not names:
        parser.error(f"--only matches none of {', '.join(SETTINGS)}")
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Full backward hook|Secure RNG|Optimal order")
    train, test = task.read(args.data, "train"), task.read(args.data, "t10k")
    if args.tune:
        cut = len(train) * 11 // 12
        train, test = TensorDataset(*train[:cut]), TensorDataset(*train[cut:])
    for name in names:
        setting = {"rounds": 40} | SETTINGS[name] | ({"rounds": args.rounds} if args.rounds else {})
        for seed in (TUNING_SEEDS if args.tune else TEST_SEEDS)[: args.seeds]:
            key = {"name": name, "tuning": args.tune, "seed": seed, "setting": setting}
            if key in [row["run"] for row in report.read(args.results)]:
                continue
            gc.collect()  # Opacus keeps the last run's data in reference cycles
            started = time.process_time()
            result = run(name, setting, seed, train, test)
            row = {
                "outcome": result.outcome,
                "results": {model: round(m["accuracy"], 4) for model, m in result.results.items()},
                "curve": {number: round(m["accuracy"], 4) for number, m in result.curve.items()},
                "bytes": result.bytes_moved,
                "cpu_seconds": round(time.process_time() - started),
            }
            with args.results.open("a") as file:
                file.write(json.dumps({"run": key} | row) + "\n")
            print(name, f"seed {seed}", row["results"] or result.detail, flush=True)
    rows = [row for row in report.read(args.results) if row["run"]["tuning"] == args.tune]
    print(report.table(rows))
    if args.plot:
        report.plot(rows, args.plot)


if __name__ == "__main__":
    main()
