"""What `site run` refuses at once, and what it may list. tests/system/faults has it at work."""

from contextlib import closing

import pytest

from fedscaffold import Client, InvalidRequest, PermissionDenied, Unauthenticated
from fedscaffold._tooling import Connection
from fedscaffold.v1.aggregation_pb2 import JobRef, ListSiteJobsRequest
from fedscaffold_service.cli.access.standing.programs import SiteFolder
from tests.support.deployment import WEIGHTS


@pytest.mark.parametrize(
    ("policy", "command", "message"),
    [
        ("# defaults", [], "give a command after --"),
        ("# defaults", ["--", "no-such-command"], "'no-such-command' is not found"),
        ('[programs]\nx = "python x.py"', [], "must be a list of words"),
        ('[programs]\nx = ["true"]\ncolumns = ["age"]', [], "must come before [programs]"),
        ("# defaults", ["--", "true"], "another `site run` is using"),
    ],
)
def test_a_wrong_setup_is_refused_at_the_start(cli, tmp_path, policy, command, message):
    cli.run("site", "invite", "a", "--output-dir", "new/folder")
    (tmp_path / "policy.toml").write_text(policy)
    flags = ("--policy", "policy.toml", "--state-dir", "site")
    with closing(SiteFolder(tmp_path / "site")):
        error = cli.error("site", "run", "new/folder/a.json", *flags, *command)
    assert message in error


def test_a_program_that_was_started_by_hand_is_told_how_to_start():
    with pytest.raises(InvalidRequest, match="start this program with `fedscaffold site run"):
        Client.from_environment()


def test_a_site_lists_only_the_jobs_that_admit_its_credentials(deployment):
    def listed(token, member="a", job=""):
        request = ListSiteJobsRequest(job=JobRef(name=job), member=member)
        with closing(Connection(deployment.address, 0, token=token, tls=deployment.tls)) as link:
            replies = link.call_once(lambda: list(link.aggregation.ListSiteJobs(request)))
        return [(each.name, each.needed) for each in replies]

    coordinator = deployment.coordinator
    identity, _ = coordinator.issue_token("a"), coordinator.issue_token("b")
    names = ("z", "finished", "evicted", "revoked", "m")
    jobs = {name: coordinator.create_job(name, WEIGHTS, sites=["a"]) for name in names}
    token = coordinator.create_job("by token", WEIGHTS, sites=["b"]).issue_token("a")
    jobs["finished"].finish()
    jobs["evicted"].evict("a")
    jobs["revoked"].revoke_token("a")
    assert listed(identity) == [("z", True), ("finished", False), ("m", True)]
    assert listed(token, job="by token") == [("by token", True)]
    for wrong in ((identity, "b"), (identity, "a", "by token"), (token,), (token, "a", "z")):
        with pytest.raises(PermissionDenied):
            listed(*wrong)
    coordinator.revoke_token("a")
    with pytest.raises(Unauthenticated):
        listed(identity)
