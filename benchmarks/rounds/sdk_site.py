"""A site on the SDK, which hands back the weights that it got."""

import os
import sys
from pathlib import Path

from benchmarks.rounds.measuring import peak_bytes
from benchmarks.rounds.workload import Workload
from fedscaffold import TLS, Client


def main(address: str, workload: Workload, site: str, ca: str = "", token: str = "") -> None:
    access = {"tls": TLS(ca=Path(ca)), "token": Path(token)} if workload.tls else {}
    with Client(
        address, job="bench", name=site, compression=workload.compression, **access
    ) as client:
        Path("/proc/self/clear_refs").write_text("5")  # starts the peak again from here
        print("resident", peak_bytes(os.getpid()), flush=True)
        for round in client.rounds():
            _ = round.correction  # the SDK refuses a site that never looks at it
            if workload.compression or workload.corrected_tensors:  # a step of zero is quicker
                for weights in round.weights.values():
                    weights *= 0.999
            if workload.algorithm == "fedavg":
                round.submit(round.weights)
            elif workload.form == "variate":
                round.submit(round.weights, variate=round.weights)
            else:
                round.submit(round.weights, lr_sum=0.1)


if __name__ == "__main__":
    main(sys.argv[1], Workload.from_argument(sys.argv[2]), *sys.argv[3:])
