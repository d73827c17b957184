import pytest
import torch

from tests.kernels.test_tree import (
    PLANNERS,
    empty_stats,
    plan_inputs,
    plan_penalties,
    texts_of,
)
from tests.support import DEVICE
from vllm.v1.worker.gpu.spec_decode.burst.drafting import next_beams
from vllm.v1.worker.gpu.spec_decode.burst.planning import beams
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow.inputs import SHARPNESS
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow.reference import beam_paths

DEPTH, BEAMS = 4, 4
EXTENDERS = [beams.extend_beams_triton, beams.extend_beams_reference]


def make_source(device=DEVICE):
    """The request in slot 0 samples."""
    noise = [40, 5, 9], [4.0, 0, 0], [3, 4, 5]
    noise = beams.TargetNoise(*(torch.tensor(x, device=device) for x in noise))
    return beams.BeamSource(DEPTH, BEAMS, noise)


def make_pass(depth, num_beams, dtype=torch.float32, device=DEVICE):
    torch.manual_seed(depth)
    rows = 3 * (num_beams if depth else 1)
    logits, tokens = (3 * torch.randn(rows, 20)).to(dtype).topk(16)
    scored = tokens, logits, torch.tensor([2, 0, -1]), torch.tensor(depth)
    return beams.Pass(*(x.to(device) for x in scored))


def search(source, num_beams, num_passes=DEPTH, run=EXTENDERS[1], dtype=torch.float32):
    """Give the chain of each request."""
    passes = (make_pass(depth, num_beams, dtype) for depth in range(num_passes))
    chains = [run(x, source.noise, source.beams, num_beams) for x in passes]
    return [tuple(chain) for chain in torch.stack(chains, 1).tolist()]


@pytest.mark.parametrize("num_beams", [1, BEAMS])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_kernel_equals_its_reference(num_beams, dtype):
    ours, expected = sources = make_source(), make_source()
    chains = [
        search(source, num_beams, DEPTH, run, dtype)
        for source, run in zip(sources, EXTENDERS, strict=True)
    ]
    assert chains[0] == chains[1]
    torch.testing.assert_close(ours.beams, expected.beams, atol=1e-7, rtol=1e-4)
    best = ours.beams.tokens[:, :, 0, 0].tolist()
    is_best = [list(chain) == row for chain, row in zip(chains[0], best, strict=True)]
    assert is_best == [True, False, True]


@pytest.mark.parametrize("run", EXTENDERS)
def test_the_beams_are_the_chain_and_the_likeliest_other_paths(run):
    chain, *_ = search(source := make_source(), BEAMS, run=run)
    read, probs = beam_paths(source.beams, 0), {(): 1.0}
    for path, place in read.items():
        tokens, scores = (x[0, len(path), place] for x in source.beams[:2])
        chances = (SHARPNESS.value * scores).softmax(0).tolist()
        for token, chance in zip(tokens.tolist(), chances, strict=True):
            probs[*path, token] = probs[path] * chance
    for depth in range(1, DEPTH):
        others = [x for x in probs if len(x) == depth and x != chain[:depth]]
        others.sort(key=probs.get, reverse=True)
        assert [x for x in read if len(x) == depth] == [chain[:depth], *others[:3]]


@pytest.mark.parametrize("run", EXTENDERS)
@pytest.mark.parametrize("score", [torch.nan, -torch.inf])
def test_beams_differ_even_if_no_token_has_a_chance(run, score):
    source, scored = make_source(), make_pass(0, BEAMS)
    scored.logits.fill_(score)
    run(scored, source.noise, source.beams, BEAMS)
    assert source.beams.chosen[:, 0].equal(scored.tokens[:, :BEAMS].int())
    assert not source.beams.probs.any()


@pytest.mark.parametrize(("num_beams", "num_passes"), [(4, 4), (4, 2), (1, 3), (1, 1)])
@pytest.mark.parametrize("penalized", [False, True])
def test_only_this_steps_beams_and_the_lookup_have_children(
    num_beams, num_passes, penalized
):
    """The first request's lookup begins with its last beam."""
    search(source := make_source(), BEAMS)
    search(source, num_beams, num_passes)
    results = []
    for run in PLANNERS:
        _, found, matches, requests, *rest = plan_inputs(0, DEPTH, 15, 16)
        requests = requests._replace(temperature=source.noise.temperature)
        found[0, 0], matches[0] = source.beams.chosen[0, 0, num_beams - 1], 2
        inputs = source.beams, found, matches, requests, *rest
        run(*inputs, stats := empty_stats(), plan_penalties() if penalized else None)
        results.append([x.tolist() for x in (*rest[0][:3], rest[1], *stats)])
    assert results[0] == results[1]
    for request in 0, 1:
        looked_up = tuple(found[request].tolist()) * bool(matches[request])
        texts = [x for x in texts_of(inputs, request) if x != looked_up[: len(x)]]
        parents = {text[:-1] for text in texts}
        assert parents <= set(beam_paths(source.beams, request))
        assert (len(parents) > num_passes) == (num_beams > 1)


def layout_inputs(has_features, device=DEVICE):
    """The buffers have room for one more request than the three."""

    def unset(*shape, dtype=torch.int64):
        return torch.full(shape, -7, dtype=dtype, device=device)

    rows, int32 = 4 * BEAMS, torch.int32
    out = next_beams.NextBeams(
        unset(4, DEPTH),
        unset(5, dtype=int32),
        unset(4, dtype=int32),
        unset(rows, dtype=int32),
        unset(rows),
        unset(rows),
        unset(rows, 600, dtype=torch.float32) if has_features else None,
        torch.tensor([0, 32, 0], dtype=int32, device=device) if has_features else None,
    )
    roots, depth = (torch.tensor(x, device=device) for x in ([10, 99, 0], 0))
    first = torch.arange(3.0, device=device)[:, None].repeat(1, 700)[:, :600]
    scored = next_beams.Scored(roots, depth, first if has_features else None)
    return scored, next_beams.empty_trees(4, DEPTH, BEAMS, device), out


@pytest.mark.parametrize(
    "run", [next_beams.lay_out_beams_triton, next_beams.lay_out_beams_reference]
)
@pytest.mark.parametrize("has_features", [True, False])
def test_each_beam_continues_its_own_path(run, has_features):
    """This draft appends its token to the number that it feeds back, in place."""
    chains = search(source := make_source(), BEAMS)
    scored, trees, out = layout_inputs(has_features)
    read = [list(beam_paths(source.beams, request)) for request in range(3)]
    for depth in range(1, DEPTH):
        run(source.beams, scored, trees, out)
        first = int(trees.first_node)
        if has_features:
            out.hidden[:12] = 20 * out.hidden[:12] + out.input_ids[:12, None]
            scored = scored._replace(hidden=out.hidden[:12])
        for row in range(3 * BEAMS):
            request, node = row // BEAMS, first + row % BEAMS
            path, root = read[request][node], scored.roots[request]
            line = [read[request].index(path[:n]) for n in range(depth + 1)]
            assert trees.ancestors[request, node] == sum(1 << n for n in line)
            assert trees.depths[request, node] == len(path) == depth
            given = out.input_ids[row], out.positions[row], out.places[row]
            assert given == (path[-1], root + depth, root + node)
            fed = sum(x * 20**n for n, x in enumerate([*path[::-1], request]))
            assert not has_features or (out.hidden[row] == fed).all()
        ends = [root + first + BEAMS for root in (10, 99 - 32 * has_features, 0)]
        assert out.seq_lens.tolist() == [*ends, -7]
        assert out.query_starts[1:].tolist() == [4, 8, 12, -7]
        scored.depth.add_(1)
    positions = out.positions.clone()
    run(source.beams, scored, trees, out)  # No pass follows the last.
    assert out.positions.equal(positions) and (positions[12:] == -7).all()
    assert list(map(tuple, out.drafts.tolist())) == [*chains, (-7,) * DEPTH]
