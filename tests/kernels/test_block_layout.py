import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import DEVICE
from vllm.v1.worker.gpu.spec_decode.burst.drafting.layout import (
    Layout,
    Pages,
    Shape,
    TargetStep,
    lay_out_reference,
    lay_out_triton,
)

PAGE, MAX_LEN, MASK, STALE = 16, 400, 9, 77


def make_inputs(requests, width, padding=0, is_dummy=False, device=DEVICE):
    """A request is (first position, rows, tokens sampled). 0 sampled is a prefill."""

    def ints(values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=device)

    count, blocks = len(requests), len(requests) + padding
    positions = [first + i for first, rows, _ in requests for i in range(rows)]
    step = TargetStep(
        ints([0, *(rows for _, rows, _ in requests)]).cumsum(0).int(),
        ints(positions, torch.int64),
        ints(list(reversed(range(count))), torch.int64),
        ints([sampled for *_, sampled in requests]),
        ints([max(0, rows - n) if n else 0 for _, rows, n in requests]),
        ints([[100 + slot] for slot in range(count)], torch.int64),
        ints([200 + slot for slot in range(count)]),
    )
    table = ints(list(range(count * MAX_LEN // PAGE))).view(count, -1)
    context, rows = len(positions) + blocks * width, blocks * width
    out = Layout(
        ints([STALE] * context, torch.int64),
        ints([STALE] * context, torch.int64),
        ints([STALE] * rows),
        ints([STALE] * rows, torch.int64),
        ints([STALE] * rows, torch.int64),
        ints([True] * rows, torch.bool),
        ints([STALE] * (blocks + 1)),
        ints([STALE] * blocks),
        ints([STALE] * blocks),
    )
    longest = max(rows for _, rows, _ in requests)
    shape = Shape(count, blocks, width, longest, rows, MASK, MAX_LEN, is_dummy)
    return step, Pages(table, table.stride(0), PAGE, 2 * PAGE), out, shape


decodes = st.tuples(st.integers(1, MAX_LEN - 8), st.integers(1, 8), st.integers(1, 8))
prefills = st.tuples(st.integers(0, 99), st.integers(1, 300), st.just(0))


@given(
    st.lists(decodes | prefills, min_size=1, max_size=5),
    st.sampled_from([3, 7, 8, 16]),
    st.integers(0, 3),
    st.booleans(),
)
def test_kernel_equals_reference(requests, width, padding, is_dummy):
    ours, expected = (make_inputs(requests, width, padding, is_dummy) for _ in range(2))
    lay_out_triton(*ours)
    lay_out_reference(*expected)
    for name, a, b in zip(Layout._fields, ours[2], expected[2], strict=True):
        assert a.tolist() == b.tolist(), name


def test_a_block_follows_the_accepted_rows_and_stops_at_the_length_limit():
    step, pages, out, shape = make_inputs([(396, 4, 2)], width=3, padding=1)
    lay_out_triton(step, pages, out, shape)
    slot = 24 * 2 * PAGE + 12  # Of position 396.
    assert out.context_slots[:6].tolist() == [slot, slot + 1, -1, -1, -1, -1]
    assert out.input_ids[:3].tolist() == [100, MASK, MASK]
    assert out.positions[:3].tolist() == [398, 399, 399]
    assert out.slots.tolist() == [slot + 2, slot + 3, -1, -1, -1, -1]
    assert out.seq_lens.tolist() == [MAX_LEN, 0]
