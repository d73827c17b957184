import pytest
import torch

from tests.kernels.test_tree import empty_stats, plan_inputs, texts_of
from tests.support import DEVICE
from vllm.v1.worker.gpu.spec_decode.burst.planning import grow, runners_up

DEPTH = 3


def make_source(found, device=DEVICE):
    """The request in slot 0 samples."""
    noise = [40, 5, 9], [4.0, 0, 0], [3, 4, 5]
    noise = runners_up.TargetNoise(*(torch.tensor(x, device=device) for x in noise))
    return runners_up.RunnersUpSource(DEPTH, noise, found.to(device))


def make_pass(depth, dtype, device=DEVICE):
    torch.manual_seed(depth)
    logits, tokens = (3 * torch.randn(3, 100)).to(dtype).topk(16)
    scored = tokens, logits, torch.tensor([2, 0, -1]), torch.tensor(depth)
    return runners_up.Pass(*(x.to(device) for x in scored))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_kernel_equals_its_reference(dtype):
    results, passes = [], [make_pass(depth, dtype) for depth in range(DEPTH)]
    for run in runners_up.extend_chain_triton, runners_up.extend_chain_reference:
        source = make_source(torch.zeros(3, 9, dtype=torch.int64))
        chain = torch.stack(
            [run(x, source.noise, source.candidates) for x in passes], 1
        )
        results.append([x.tolist() for x in (chain, *source.candidates)])
    assert results[0] == results[1]
    best = torch.stack([x.tokens[:, 0] for x in passes], 1)
    assert (chain == best).all(1).tolist() == [True, False, True]


@pytest.mark.parametrize("run", [grow.grow_trees_triton, grow.grow_trees_reference])
def test_only_the_chain_and_the_lookup_have_children(run):
    """The first request's lookup leaves the chain after one token."""
    _, found, matches, requests, *rest = plan_inputs(0, DEPTH, 15, 33)
    source = make_source(found)
    requests = requests._replace(temperature=source.noise.temperature)
    passes = [make_pass(depth, torch.float32) for depth in range(DEPTH)]
    extend = runners_up.extend_chain_reference
    chain = torch.stack([extend(x, source.noise, source.candidates) for x in passes], 1)
    found[0, 0], found[0, 1] = chain[0, 0], passes[1].tokens[0, 2]
    matches[0] = 2
    inputs = source.propose(None, chain, 0), found, matches, requests, *rest
    run(*inputs, empty_stats())
    for request in 0, 1:
        own, looked_up = (tuple(x[request].tolist()) for x in (chain, found))
        texts = texts_of(inputs, request)
        assert texts[0] == own[:1] and own in texts
        others = [text for text in texts if text != looked_up[: len(text)]]
        assert all(text[:-1] == own[: len(text) - 1] for text in others)
        assert {len(text) for text in others} == {1, 2, 3}
