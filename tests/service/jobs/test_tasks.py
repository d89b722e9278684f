import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedscaffold_service.jobs.tasks import in_thread


@pytest.mark.parametrize("fails", [False, True])
def test_a_cancelled_caller_stays_until_its_thread_is_done(fails):
    release, steps = threading.Event(), []

    def work():
        release.wait()
        steps.append("worked")
        if fails:
            raise OSError

    async def caller(threads):
        try:
            await in_thread(threads, work)
            steps.append("went on")
        finally:
            steps.append("left")

    async def main(threads):
        task = asyncio.create_task(caller(threads))
        for _ in range(3):
            await asyncio.sleep(0)
            task.cancel()
        release.set()
        await asyncio.wait([task])
        return task

    with ThreadPoolExecutor(1) as threads:
        assert asyncio.run(main(threads)).cancelled()
    assert steps == ["worked", "left"]
