from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fedscaffold import Coordinator
from testbed.service import ServiceProcess
from tests.support.puppet import Puppet, open_channel

pytestmark = pytest.mark.slow


def test_20_sites_with_a_resnets_parameters_keep_the_service_under_512_mib(tmp_path):
    values = np.random.default_rng(0).standard_normal(11_700_000, np.float32)
    model = {f"t{n}": part for n, part in enumerate(np.array_split(values, 62))}

    def take_part(name):
        """Drops what it downloads and uploads the shared `body`, so that it holds no model."""
        with open_channel(service.address) as channel:
            site = Puppet(channel, "job", name).enroll()
            for _ in range(2):
                download = site.start_fetch(wait=60)
                own = type(first)(header=first.header)
                own.header.member = name
                own.header.ticket.CopyFrom(next(download).header.ticket)
                assert sum(len(message.chunk) for message in download) == 2 * values.nbytes
                assert site.send([own, *body]) == "accepted"

    with ServiceProcess(tmp_path / "state") as service, Coordinator(service.address) as admin:
        job = admin.create_job("job", model, min_clients=20, quorum=20, presence_timeout=3600)
        with open_channel(service.address) as channel:
            first, *body = Puppet(channel, "job", "0").enroll().upload(None, model, lr_sum=0.1)
        with ThreadPoolExecutor(20) as threads:
            list(threads.map(take_part, map(str, range(20))))
        assert len(next(each for each in job.watch() if each.number == 2).counted) == 20
        assert service.peak_memory() < 512 << 20
