import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedscaffold_service.store.cluster.blobs import part_bytes
from fedscaffold_service.workers.tasks import cuts_of, tasks_of

MIB = 1 << 20
BLOCK = MIB // 2 + 8


def check_against_the_limits_of_s3(**blobs):
    blobs = {name: sizes for name, sizes in blobs.items() if any(sizes)}
    cuts = cuts_of(blobs)
    tasks = tasks_of(cuts)
    for name, sizes in blobs.items():
        size, offsets = cuts[name].part_bytes, cuts[name].offsets
        owners = [(part, task) for task in tasks for part in task.parts.get(name, ())]
        assert [part for part, _ in owners] == list(range(len(owners)))
        assert (len(owners) - 1) * size < sum(sizes) <= len(owners) * size
        assert len(owners) <= 10_000
        assert 5 * MIB <= size <= 5120 * MIB
        for block in filter(sizes.__getitem__, range(len(sizes))):
            touched = range(offsets[block] // size, (offsets[block + 1] - 1) // size + 1)
            assert all(block in owners[part][1].blocks for part in touched)
    return tasks


def computed(tasks):
    return sum(len(task.blocks) for task in tasks)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.sampled_from([9, BLOCK, MIB]), st.booleans(), st.integers(1, 25)), min_size=1
    )
)
def test_any_mixture_of_tensors_and_buffers_gives_parts_that_s3_takes(runs):
    blocks = [(size, trains) for size, trains, count in runs for _ in range(count)]
    check_against_the_limits_of_s3(
        model=[size for size, _ in blocks], total=[2 * size * trains for size, trains in blocks]
    )


@pytest.mark.parametrize(("parameters", "count"), [(1e9, 763), (32e9, 9766)])
def test_a_large_model_makes_many_tasks_and_computes_each_block_once(parameters, count):
    blocks = int(parameters) // (1 << 17)
    tasks = check_against_the_limits_of_s3(model=[BLOCK] * blocks, total=[MIB + 8] * blocks)
    assert (len(tasks), computed(tasks)) == (count, blocks)


def test_a_few_buffers_cost_each_task_one_more_block_at_the_most():
    tasks = check_against_the_limits_of_s3(
        model=[200_000, 400, *[BLOCK] * 200], total=[0, 0, *[MIB + 8] * 200]
    )
    assert len(tasks) == 21
    assert computed(tasks) <= 202 + 21


def test_a_long_run_of_buffers_between_small_tensors_is_still_cut_into_parts():
    model, total = [16, *[BLOCK] * 20_000, 16], [24, *[0] * 20_000, 24]
    assert computed(check_against_the_limits_of_s3(model=model, total=total)) < 23_000


def test_a_streamed_blob_has_equal_parts_up_to_24_gibibytes_and_may_reach_four_tebibytes():
    sizes = [part_bytes(number) for number in range(10_000)]
    assert (min(sizes), max(sizes)) == (5 * MIB, 5120 * MIB)
    assert sizes.count(5 * MIB) * 5 * MIB > 24 << 30
    assert sum(sizes) > 4 << 40
