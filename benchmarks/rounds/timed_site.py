"""A site on the SDK, which times one download and one upload of the model in each round."""

import sys
import time

from fedscaffold import Client


def main(address: str) -> None:
    with Client(address, job="bench", name="0") as client:
        for round in client.rounds():
            _ = round.correction  # the SDK refuses a site that never looks at it
            started = time.perf_counter()
            client.weights()
            downloaded = time.perf_counter()
            round.submit(round.weights, lr_sum=0.1)
            print("seconds", downloaded - started, time.perf_counter() - downloaded, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
