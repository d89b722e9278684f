import gc

import pytest


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    """Both trainers write to the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def lone_job(federate):
    """Runs a site as a job's only member, and gives the job."""

    def run(site, rounds=3, job_options=None, **options):
        given = {"manual": False, "min_clients": 1, "rounds": rounds} | (job_options or {})
        sites = federate(site.model, **given)
        site.join(sites["a"], **options)
        return sites.job

    return run


@pytest.fixture(scope="module", autouse=True)
def quick_garbage_collection():
    """Each `Trainer.train()` runs a full collection, which would walk all that is imported."""
    gc.collect()  # or a dropped Budget of an earlier test would stay, and withhold evaluations
    gc.freeze()
    yield
    gc.unfreeze()
