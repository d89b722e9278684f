"""A site of two real processes, over gloo."""

from contextlib import ExitStack

import pytest
import torch

from tests.sdk.torch.parallel_sites import NormedLine
from tests.sdk.torch.ranks import (
    ROUNDS,
    Line,
    X,
    assert_as_by_hand,
    beside_another_site,
    launch,
    models_by_hand,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(500)]

SITES = "tests.sdk.torch.parallel_sites"


def test_two_processes_equal_one_on_the_joined_batch(federate, service, tmp_path):
    with (
        beside_another_site(federate, Line()) as job,
        beside_another_site(federate, NormedLine()) as normed,
    ):
        launch(SITES, tmp_path, service.address, {"plain": job, "normed": normed}, torchrun=True)
    assert_as_by_hand(job, tmp_path)
    # The other site leaves the statistics alone, so the job's move half as fast.
    for process in range(2):
        own = torch.load(tmp_path / f"{normed.name}-{process}.pt")
        torch.testing.assert_close(own, (1 - 0.9**ROUNDS) * X.mean(0))
    assert normed.evaluations()[-1].loss == pytest.approx(0.95**ROUNDS * X.mean(0).norm().item())


def test_a_process_that_dies_or_strays_fails_the_round_and_hangs_nothing(
    federate, service, tmp_path
):
    with ExitStack() as stack:
        jobs = {
            site: stack.enter_context(beside_another_site(federate, Line(), rounds))
            for site, rounds in {"0 dies": 2, "1 dies": 2, "unwrapped": 1, "skipping": 1}.items()
        }
        output = launch(SITES, tmp_path, service.address, jobs)
    for site, codes, model in [
        ("0 dies", [-9, 1], 1),
        ("1 dies", [1, -9], 1),
        ("unwrapped", [1, 1], 0),
        ("skipping", [1, 1], 0),
    ]:
        assert f"{jobs[site].name} ended with {codes}" in output
        kept = torch.from_numpy(jobs[site].weights()["w"])
        torch.testing.assert_close(kept, models_by_hand()[model])
    assert output.count("InvalidRequest: the site's processes have trained different weights") == 2
    assert output.count("every process must train each round to its end") >= 2
