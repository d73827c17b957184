"""Trees on recurrent layers give what each node's own path gives, token by token."""

from copy import deepcopy
from typing import NamedTuple

import pytest
import torch
from torch.nn import functional

from tests.support import DEVICE, relative_error
from tests.support.trees import lineage, random_trees
from vllm.v1.attention.backends.burst.recurrent import Heads, Record, Requests, States
from vllm.v1.attention.backends.burst.recurrent import commit as commits
from vllm.v1.attention.backends.burst.recurrent import conv as convs
from vllm.v1.attention.backends.burst.recurrent import prefill as prefills
from vllm.v1.attention.backends.burst.recurrent import scan as scans
from vllm.v1.attention.backends.burst.tree import Trees

NODES, BLOCK = 63, 64
DELTA_NET, MAMBA2 = Heads(2, 1, 32, 48, True), Heads(4, 2, 24, 8, False)
QWEN, NEMOTRON = Heads(48, 16, 128, 128, True), Heads(64, 8, 128, 64, False)
REFERENCE = convs.tree_conv_reference, scans.tree_scan_reference
REFERENCE += (commits.commit_reference,)
TRITON = convs.tree_conv_triton, scans.tree_scan_triton, commits.commit_triton
# Rows, the tokens before them, the slot of a tree, and the last node that is accepted.
REQUESTS = [
    (63, 60, 2, 40),  # The path crosses into the next block.
    (9, 62, 0, 0),  # The rows do, but the path does not.
    (20, 59, -1, 4),  # A chain that ends just as its block does.
    (1, 64, -1, 0),
    (3, 0, -1, 1),  # A prompt of one token, on a page that holds another's state.
]


class Layer(NamedTuple):
    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    gates: scans.Gates
    states: States


class Step(NamedTuple):
    heads: Heads
    layers: list[Layer]
    requests: Requests
    trees: Trees
    accepted: commits.Accepted
    paths: list[list[list[int]]]  # by request and node


def make_layer(heads, num_rows, num_reqs, dtype, device):
    def new(*shape, dtype=dtype):
        return torch.randn(shape).to(device, dtype)

    count, blocks = heads.num_heads, 2 * num_reqs + 1
    steps, rates = new(num_rows, 2 * count).chunk(2, 1)
    decays = new(count, dtype=torch.float32) - 2
    gates = scans.Gates(steps, new(count), decays, rates)
    if not heads.is_delta_net:
        gates = gates._replace(decay_rates=-decays.exp(), extra=new(count))
    table = (torch.randperm(blocks - 1) + 1).view(num_reqs, 2).to(device, torch.int32)
    shape = blocks, 2, count, heads.value_size, heads.key_size
    matrices = new(*shape, dtype=torch.float32)[:, 0]
    return Layer(
        new(num_rows, heads.channels + 16)[:, :-16],
        new(heads.channels, 4),
        None if heads.is_delta_net else new(heads.channels),
        gates,
        States(new(blocks, 3, heads.channels), matrices, table, BLOCK),
    )


def make_step(heads, dtype, specs=REQUESTS, device=DEVICE, num_layers=2):
    torch.manual_seed(0)
    counts, before, slots, last = map(torch.tensor, zip(*specs, strict=True))
    trees = random_trees(slots.tolist(), NODES, 0, device)
    chain = [0, *range(NODES)]
    paths = [
        [
            lineage(chain if s < 0 else trees.parents[s].tolist(), n)
            for n in range(count)
        ]
        for s, count in zip(slots.tolist(), counts, strict=True)
    ]
    nodes, rejected = torch.zeros(len(specs), NODES), counts.clone()
    for request, slot in enumerate(slots):
        path = paths[request][last[request]]
        nodes[request, : len(path)] = torch.tensor(path) * (slot >= 0)
        rejected[request] -= len(path)
    ints = functional.pad(counts.cumsum(0), (1, 0)), before + counts, nodes, rejected
    ints = [x.to(device, torch.int32) for x in ints]
    sizes = heads, int(counts.sum()), len(specs), dtype, device
    layers = [make_layer(*sizes) for _ in range(num_layers)]
    accepted = commits.Accepted(trees.slots, *ints[2:])
    return Step(heads, layers, Requests(*ints[:2]), trees, accepted, paths)


def run(functions, step):
    """Give each layer's output, and commit."""
    (conv, scan, commit), heads, x = functions, step.heads, step.layers[0].x
    record, outputs = Record.allocate(len(step.layers), len(x) + 1, heads, x), []
    for index, layer in enumerate(step.layers):
        common = layer.states, step.requests, step.trees, record.of_layer(index)
        outputs.append(x.new_full((len(x), heads.num_heads * heads.value_size), 1e4))
        conv(*layer[:3], *common)
        scan(heads, layer.gates, *common, outputs[-1])
    states = commits.AllStates([layer.states for layer in step.layers])
    commit(heads, states, step.requests, step.accepted, record)
    return torch.stack(outputs)


def decode(heads, layer, rows, window, state):
    """Give the last output and the states after plain decoding of `rows`, in fp64."""
    gates, state = layer.gates, state.double()
    for row in rows:
        taps = torch.cat([window, layer.x[row, None]])
        window, mixed = taps[1:], (taps.double() * layer.weight.T).sum(0)
        mixed = functional.silu(mixed if layer.bias is None else mixed + layer.bias)
        q, k, v = (part[0].double()[..., None] for part in heads.split(mixed[None]))
        step = functional.softplus(gates.steps[row] + gates.bias)[:, None, None]
        a = gates.decay_rates[:, None, None]
        if heads.is_delta_net:
            q, k = functional.normalize(q, dim=1), functional.normalize(k, dim=1)
            state = state * (-a.exp() * step).exp()
            beta = gates.extra[row].sigmoid()[:, None, None]
            state = state + beta * (v - state @ k) @ k.mT
            out = state @ q / heads.key_size**0.5
        else:
            state = state * (a * step).exp() + step * v @ k.mT
            out = state @ q + gates.extra[:, None, None] * v
    return out.flatten(), window, state


@pytest.mark.parametrize("heads", [DELTA_NET, MAMBA2], ids=["delta net", "Mamba2"])
def test_the_reference_is_plain_decoding_along_each_path(heads):
    step = make_step(heads, torch.float32, num_layers=1)
    [layer], pages = deepcopy(step.layers), step.layers[0].states
    [out] = run(REFERENCE, step)
    touched = set()
    for request, (count, before, _, last) in enumerate(REQUESTS):
        start, blocks = int(step.requests.query_starts[request]), pages.table[request]
        running = int(blocks[(before + count - 1) // BLOCK])
        old = [field[running] * (before > 0) for field in layer.states[:2]]
        paths = [[start + node for node in path] for path in step.paths[request]]
        for path in paths:
            assert (
                relative_error(out[path[-1]], decode(heads, layer, path, *old)[0])
                < 1e-4
            )
        expected = {running: paths[last]}
        if before < BLOCK <= before + len(paths[last]):
            expected[int(blocks[0])] = paths[last][: BLOCK - before]
        for block, path in expected.items():
            _, window, state = decode(heads, layer, path, *old)
            assert torch.equal(pages.windows[block], window)
            assert relative_error(pages.matrices[block], state) < 1e-5
        touched |= set(expected)
    others = [block for block in range(len(pages.windows)) if block not in touched]
    assert len(touched) == len(REQUESTS) + 2
    assert torch.equal(pages.matrices[others], layer.states.matrices[others])


def compare(step):
    twin, exact = deepcopy(step), step.layers[0].x.dtype == torch.float32
    ours, expected = run(TRITON, step), run(REFERENCE, twin)
    errors = (ours - expected).float().norm(dim=2) / expected.float().norm(dim=2)
    assert errors.max() < (1e-4 if exact else 1e-2)
    for layer, other in zip(step.layers, twin.layers, strict=True):
        assert torch.equal(layer.states.windows, other.states.windows)
        error = relative_error(layer.states.matrices, other.states.matrices)
        assert error < (1e-5 if exact else 1e-3)


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("heads", "dtype", "specs"),
    [
        (DELTA_NET, torch.float32, REQUESTS),
        (DELTA_NET, torch.float16, [(25, 70, 1, 24), (2, 9, 0, 1)]),
        (MAMBA2, torch.float32, REQUESTS),
        on_gpu(QWEN, torch.bfloat16, REQUESTS),
        on_gpu(QWEN, torch.bfloat16, [(32, 70, 1, 24)]),
        on_gpu(NEMOTRON, torch.bfloat16, REQUESTS),
    ],
)
def test_the_kernels_equal_the_references(heads, dtype, specs):
    compare(make_step(heads, dtype, specs))


@pytest.mark.parametrize(
    ("heads", "dtype"), [(DELTA_NET, torch.float32), on_gpu(QWEN, torch.bfloat16)]
)
@pytest.mark.parametrize("rate_scale", [1.0, 2.0])
def test_a_run_of_one_token_as_deep_as_the_lookup_goes(heads, dtype, rate_scale):
    """Equal keys, no decay and a high rate make the triangular system its hardest."""
    step = make_step(heads, dtype, [(63, 9, -1, 62)], num_layers=1)
    [layer] = step.layers
    layer.x[:], layer.gates.steps[:], layer.gates.extra[:] = layer.x[0].clone(), -9, 2
    step.layers[0] = layer._replace(gates=layer.gates._replace(rate_scale=rate_scale))
    compare(step)


def test_padding_and_the_rows_of_a_dummy_run_are_left_alone():
    step = make_step(DELTA_NET, torch.float32, [(5, 9, 0, 2), (63, 9, -1, 0)] * 2)
    starts = torch.tensor([0, 5, 5, 75, 130], dtype=torch.int32, device=DEVICE)
    [layer, _], requests = step.layers, step.requests._replace(query_starts=starts)
    for conv, scan, _ in REFERENCE, TRITON:
        record = Record.allocate(1, 100, step.heads, layer.x).of_layer(0)
        out = layer.x.new_zeros(len(layer.x), 2, 48)
        conv(*layer[:3], layer.states, requests, step.trees, record)
        scan(step.heads, layer.gates, layer.states, requests, step.trees, record, out)
        assert out[:5].all() and not out[5:].any()


# Rows, the tokens before them, and the rows before a checkpoint.
PROMPTS = [(0, 9, 0), (100, 0, 64), (2, 70, 0), (1, 0, 0), (45, 59, 5), (32, 3, 0)]


def run_prefills(function, heads, dtype, repeats_one_token=False, device=DEVICE):
    """Give the layer before and after, and its output. Three rows are another's."""
    torch.manual_seed(0)
    counts, before, stops = map(torch.tensor, zip(*PROMPTS, strict=True))
    starts = 3 + functional.pad(counts.cumsum(0), (1, 0))
    layer = make_layer(heads, int(starts[-1]), len(PROMPTS), dtype, device)
    if repeats_one_token:
        layer.x[:], layer.gates.steps[:], layer.gates.extra[:] = 0.5, -9, 2
    checkpoints = torch.stack([stops, layer.states.table[:, 0].cpu()], 1)
    ints = (x.to(device, torch.int32) for x in (starts, before + counts, checkpoints))
    given = prefills.Prefills(Requests(next(ints), next(ints)), next(ints))
    out = layer.x.new_full((len(layer.x), heads.num_heads * heads.value_size), 1e4)
    old = deepcopy(layer)
    function(*layer[:3], heads, layer.gates, layer.states, given, out)
    return old, layer, out


@pytest.mark.parametrize("heads", [DELTA_NET, MAMBA2], ids=["delta net", "Mamba2"])
def test_the_prefill_reference_is_plain_decoding(heads):
    old, layer, out = run_prefills(prefills.prefill_reference, heads, torch.float32)
    start, pages, touched = 3, layer.states, []
    for (count, before, stop), blocks in zip(PROMPTS, pages.table, strict=True):
        running = int(blocks[(before + count - 1) // BLOCK])
        initial = [field[running] * (before > 0) for field in old.states[:2]]
        for end, block in (stop, int(blocks[0])), (count, running):
            if end:
                last, window, state = decode(
                    heads, old, range(start, start + end), *initial
                )
                assert relative_error(out[start + end - 1], last) < 1e-4
                assert torch.equal(pages.windows[block], window)
                assert relative_error(pages.matrices[block], state) < 1e-5
                touched.append(block)
        start += count
    others = [block for block in range(len(pages.windows)) if block not in touched]
    assert torch.equal(pages.matrices[others], old.states.matrices[others])
    assert len(touched) == 7 and (out[:3] == 1e4).all()


@pytest.mark.parametrize(
    ("heads", "dtype", "repeats_one_token"),
    [
        (DELTA_NET, torch.float32, False),
        (DELTA_NET, torch.float32, True),
        (MAMBA2, torch.float32, False),
        on_gpu(QWEN, torch.bfloat16, False),
        on_gpu(QWEN, torch.bfloat16, True),
        on_gpu(NEMOTRON, torch.bfloat16, False),
    ],
)
def test_the_prefill_kernels_equal_the_reference(heads, dtype, repeats_one_token):
    (_, layer, ours), (_, other, expected) = (
        run_prefills(function, heads, dtype, repeats_one_token)
        for function in (prefills.prefill_triton, prefills.prefill_reference)
    )
    limit = 1e-4 if dtype == torch.float32 else 1e-2
    errors = (ours - expected).float().norm(dim=1) / expected.float().norm(dim=1)
    assert errors.max() < limit
    assert torch.equal(layer.states.windows, other.states.windows)
    for block, state in enumerate(layer.states.matrices):
        assert relative_error(state, other.states.matrices[block]) < limit / 2
