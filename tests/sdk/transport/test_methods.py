import threading

import pytest

from fedscaffold._transport import methods, streams
from tests.support.federation import filled


def out_of_memory(*arguments):
    raise MemoryError


def test_running_out_of_memory_in_an_upload_is_raised_as_it_is(federate, monkeypatch, caplog):
    round = federate().invite()
    with monkeypatch.context() as patch:
        patch.setattr(streams, "chunk_message", out_of_memory)
        with pytest.raises(MemoryError):
            round.submit(filled(1), lr_sum=1)
    assert not [record for record in caplog.records if record.name.startswith("grpc")]
    assert round.submit(filled(1), lr_sum=1).status == "accepted"


def test_running_out_of_memory_in_a_download_is_raised_as_it_is(federate, monkeypatch):
    job = federate().job
    monkeypatch.setattr(methods, "chunk_in", out_of_memory)
    with pytest.raises(MemoryError):
        job.weights()


@pytest.mark.parametrize("signalled", [KeyboardInterrupt, SystemExit])
def test_a_signal_that_lands_as_grpc_starts_to_wait_is_raised_as_it_is(
    federate, monkeypatch, signalled
):
    job, wait, caller = federate().job, threading.Condition.wait, threading.current_thread()

    def cut_short(condition, timeout=None):
        if threading.current_thread() is not caller:
            return wait(condition, timeout)
        condition.release()  # Python's own takes no care of a signal right after this
        raise signalled

    with monkeypatch.context() as patch:
        patch.setattr(threading.Condition, "wait", cut_short)
        with pytest.raises(signalled):
            next(job.watch())
