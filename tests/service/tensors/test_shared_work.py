"""What a round's sites share is worked out once, and a close reads each variate once."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fedscaffold_service.tensors.stored import RecentBlocks, StoredTensors
from tests.support.federation import returning

MIB = 1 << 20


@pytest.mark.parametrize("download_compression", [None, "int8"])
def test_a_round_reads_the_total_once_for_all_sites(federate, monkeypatch, download_compression):
    sites = federate({"w": np.ones(3, np.float32)}, download_compression=download_compression)
    sites.run_round(dict.fromkeys("abcd", returning(2)))
    reads, read = Counter(), StoredTensors.read

    def counted(self, blob, extent, block):
        reads[extent] += 1
        return read(self, blob, extent, block)

    monkeypatch.setattr(StoredTensors, "read", counted)
    sites.job.open_round(list("abc"))
    for name in "abc":
        returning(3)(sites.fetch(name))
    assert reads["variate_sum"] == 1
    reads.clear()
    sites.job.close_round()
    assert (reads["variate_sum"], reads["variate"]) == (1, 2 * 3)  # the old and the new of each


def test_the_blocks_used_longest_ago_go_at_16_mib():
    recent, made = RecentBlocks(), []
    for key in [*range(16), 0, 16, 0, 2, 1]:
        recent.get(key, MIB, lambda key=key: made.append(key) or np.zeros(1))
    assert made == [*range(17), 1]


def test_threads_that_ask_together_share_one_result_and_a_failure_is_not_kept():
    recent, together = RecentBlocks(), threading.Barrier(4)
    with pytest.raises(ZeroDivisionError):
        recent.get("c", 8, lambda: 1 / 0)

    def ask(_):
        together.wait()
        return recent.get("c", 8, lambda: np.ones(MIB))

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(ask, range(4))
    assert all(other is first for other in others)
    assert not first.flags.writeable
