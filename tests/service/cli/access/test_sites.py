from pathlib import Path

import numpy as np
import pytest

from fedscaffold import Client, InvalidRequest, Unauthenticated


def test_one_invitation_joins_each_job_that_admits_it(cli):
    np.savez("model.npz", w=np.zeros(2))
    cli("site", "invite", "St Mary", "luke")
    cli("job", "create", "first", "model.npz", "--site", "St Mary", "--site", "luke")
    cli("job", "create", "second", "model.npz")
    cli("site", "add", "second", "luke")
    assert "they admit site 'luke'" in cli("health", "luke.json")
    with pytest.raises(InvalidRequest, match="choose one with job="):
        Client.from_file("luke.json")
    for job in ("first", "second"):
        Client.from_file("luke.json", job=job).close()

    cli("site", "revoke", "luke")
    with pytest.raises(Unauthenticated):
        Client.from_file("luke.json", job="first")
    assert cli.run("health", "luke.json").status == 1
    sites = {each["name"]: (each["revoked"], each["jobs"]) for each in cli.json("site", "list")}
    assert (sites["St Mary"], sites["luke"]) == ((False, ["first"]), (True, ["first", "second"]))
    assert "first, second" in cli("site", "list")


def test_a_file_in_the_way_stops_every_invitation_before_any_token_ends(cli):
    Path("out").mkdir()
    cli("site", "invite", "a", "-o", "out")
    Path("out/b.json").write_text("notes")
    assert "b.json exists" in cli.error("site", "invite", "a", "b", "-o", "out")
    assert "File exists" in cli.error("site", "invite", "a", "-o", "out/b.json")
    cli("health", "out/a.json")


def test_it_warns_of_a_site_that_will_be_unable_to_join(cli):
    np.savez("model.npz", w=np.zeros(2))
    assert not cli.run("site", "invite", "east", "west").err
    again = cli.run("site", "invite", "east", "south").err
    assert again == "warning: 'east' is shut out of its jobs until it has this new file\n"

    assert "`member invite` is separate" in cli("site", "revoke", "west")
    revoked = "warning: 'west' is revoked, and cannot join until `site invite` is run for it\n"
    created = cli.run("job", "create", "warned", "model.npz", "--site", "east", "--site", "west")
    assert created.err == revoked
    assert cli.run("site", "add", "warned", "west").err == revoked
    assert not cli.run("site", "add", "warned", "south").err
    assert not cli.run("site", "invite", "west").err


def test_a_fingerprint_goes_by_the_name_in_an_invitation_and_a_new_key_is_named(cli, job_name):
    cli("site", "invite", job_name)
    first = cli.run("site", "fingerprint", job_name)
    assert "a new key" in first.err
    again = cli.run("site", "fingerprint", f"{job_name}.json")
    assert (again.out, again.err) == (first.out, "")
    assert "cannot read the invitation" in cli.error("site", "fingerprint", "mistyped.json")
