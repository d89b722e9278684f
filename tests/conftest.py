import functools
import os
import signal
import tempfile
import uuid
from contextlib import suppress
from unittest.mock import patch

import pytest

from fedscaffold import Coordinator, JobNotFound
from fedscaffold_service import LocalService
from tests.support.federation import Federation, filled

pytest_plugins = [
    "tests.support.cli_fixtures",
    "tests.support.cluster_fixtures",
    "tests.support.security_fixtures",
    "tests.support.targets",
]

# Nothing that a test starts may call out.
os.environ |= {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",  # importing bitsandbytes looks for a kernel there
    "USE_HUB_KERNELS": "0",  # and so does a Transformers model on a GPU
    "WANDB_MODE": "disabled",
    "AWS_EC2_METADATA_DISABLED": "true",
}
# Sites keep their keys and variates there unless they are given a folder.
os.environ["XDG_STATE_HOME"] = (_state_home := tempfile.TemporaryDirectory()).name
for variable in [name for name in os.environ if name.startswith("FEDSCAFFOLD_")]:
    del os.environ[variable]
# A shell's background job ignores Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="module")
def service():
    """One for each file, so that the jobs which tests leave behind do not pile up."""
    with LocalService() as running:
        yield running


@pytest.fixture
def coordinator(service):
    with Coordinator(service.address, retry_timeout=10) as connected:
        yield connected


@pytest.fixture(scope="session")
def quick_rdp():
    """Opacus takes 0.2 s for each ε, nearly all in a pure function of few distinct arguments."""
    from opacus.accountants.analysis import rdp

    with patch.object(rdp, "_compute_rdp", functools.cache(rdp._compute_rdp)):
        yield


@pytest.fixture
def job_name():
    return f"job-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def federate(service, coordinator):
    """Makes a `Federation` with a job of its own, from arrays or from a PyTorch module.

    The job is manual unless the options say otherwise.
    """
    made = []

    def make(model=None, *, name=None, compression=None, **options):
        if isinstance(model, dict | None):
            create_job, model = Coordinator.create_job, model or filled(0)
        else:
            from fedscaffold.torch import create_job
        name = name or f"job-{uuid.uuid4().hex[:8]}"
        job = create_job(coordinator, name, model, **{"manual": True} | options)
        made.append(Federation(service.address, job, compression=compression))
        return made[-1]

    yield make
    for federation in made:
        federation.close()
        with suppress(JobNotFound):
            federation.job.delete()
