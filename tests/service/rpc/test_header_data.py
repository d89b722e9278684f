"""The headers have fields for tensors, which the service does not use."""

import numpy as np
import pytest

from tests.support.federation import filled
from tests.support.puppet import Puppet, open_channel, refused


@pytest.fixture
def invited(service, federate):
    with open_channel(service.address) as channel:
        job = federate(filled(2)).job
        site = Puppet(channel, job.name, "a").enroll()
        job.open_round(["a"])
        yield job, site


def test_a_site_that_could_read_data_in_the_header_gets_chunks(invited):
    _, site = invited
    first, *rest = site.start_fetch(reads_data=True)
    assert (first.header.data, first.header.max_data_bytes) == (b"", 0)
    assert b"".join(reply.chunk for reply in rest) == np.array([2.0, 2, 2, 0, 0, 0]).tobytes()


@pytest.mark.parametrize("with_chunks", [False, True])
def test_an_update_with_data_in_its_header_is_refused_and_may_come_again(invited, with_chunks):
    job, site = invited
    ticket = site.fetch().ticket
    first, *rest = site.upload(ticket, filled(1), lr_sum=1)
    first.header.data = np.full(3, 7.0).tobytes()
    with refused("InvalidUpdate", "send the tensors as chunks"):
        site.send([first, *rest] if with_chunks else [first])
    assert site.send(site.upload(ticket, filled(1), lr_sum=1)) == "accepted"
    job.close_round()
    assert job.weights()["w"].tolist() == [1, 1, 1]
