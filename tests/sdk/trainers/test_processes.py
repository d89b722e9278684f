"""Each trainer as a site of two real processes, over gloo."""

from contextlib import ExitStack

import pytest

from tests.sdk.torch.ranks import Line, X, assert_as_by_hand, beside_another_site, launch
from tests.sdk.trainers.parallel_sites import LineModule

pytestmark = [pytest.mark.slow, pytest.mark.timeout(500)]

SITES = "tests.sdk.trainers.parallel_sites"
EXIT_CODES = {", 0 dies": [-9, 1], ", 1 dies": [1, -9]}


def test_two_processes_under_torchrun_equal_one_on_the_joined_batch(federate, service, tmp_path):
    with (
        beside_another_site(federate, LineModule(Line())) as lightning,
        beside_another_site(federate, Line()) as transformers,
    ):
        jobs = {"lightning": lightning, "transformers": transformers}
        launch(SITES, tmp_path, service.address, jobs, torchrun=True)
    for job in jobs.values():
        assert_as_by_hand(job, tmp_path)
        assert {each.participants["a"].examples for each in job.history()} == {len(X)}


def test_a_process_that_dies_fails_the_round_and_hangs_nothing(federate, service, tmp_path):
    """One test, since each launch spends seconds on imports."""
    models = {"lightning": LineModule(Line()), "transformers": Line()}
    with ExitStack() as stack:
        jobs = {
            trainer + fault: stack.enter_context(beside_another_site(federate, model, 2))
            for trainer, model in models.items()
            for fault in EXIT_CODES
        }
        output = launch(SITES, tmp_path, service.address, jobs)
    for trainer in models:
        for fault, codes in EXIT_CODES.items():
            job = jobs[trainer + fault]
            assert f"{job.name} ended with {codes}" in output, output
            assert job.status().model == 1
