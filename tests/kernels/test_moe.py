"""The weights are repacked by vLLM's and Humming's own code, with or without a GPU."""

from unittest.mock import Mock

import pytest
import torch

from benchmarks.moe import ALL_QUANTIZATIONS, QUANTIZATIONS, SHAPES, Checkpoint, Shape
from tests.support import DEVICE, relative_error
from tests.support.hopper import hopper  # noqa: F401
from tests.support.host_cuda import cuda_kernels  # noqa: F401
from vllm.model_executor.kernels.burst.moe import cuda, kernels, reference
from vllm.model_executor.layers.burst.experts import experts_of

pytestmark = pytest.mark.usefixtures("hopper")
# The interpreter takes the kernels' path in fp32, which allows a tight bound.
DTYPE, CLOSE = (
    (torch.bfloat16, 5e-3) if DEVICE.type == "cuda" else (torch.float32, 1e-5)
)
quantizations = pytest.mark.parametrize("quantization", QUANTIZATIONS)


@pytest.fixture(autouse=True)
def dirty_memory(monkeypatch):
    def new_empty(tensor, *size, real=torch.Tensor.new_empty, **named):
        made = real(tensor, *size, **named)
        return made.fill_(torch.nan if made.is_floating_point() else 77)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)


def with_uneven_outputs(checkpoint):
    """Humming then gives each output a second scale of its own, if there is one."""
    tensors = checkpoint.tensors
    if checkpoint.shape.quantization == "nvfp4":
        factors = tensors["w13_weight_scale_2"]
        factors[:, 1] *= 3
        factors.copy_(factors.bfloat16())
        scales = tensors["w13_weight_scale"].view(torch.uint8)
        scales[:, ::3] %= 16  # Half of these are subnormal.
    else:
        for scales in (tensors["w13_weight_scale"], tensors["w2_weight_scale"]):
            scales -= torch.randint_like(scales[..., :1], 3)
            scales[:, 5] -= 14
    return checkpoint


def run_both(checkpoint, x, topk_weights, ids):
    experts = experts_of(checkpoint.layer())
    paths = kernels, reference
    return [path.run_experts(x.to(DTYPE), experts, ids, topk_weights) for path in paths]


@quantizations
@pytest.mark.parametrize("is_uneven", [False, True])
def test_the_layout_gives_back_the_checkpoint(quantization, is_uneven):
    checkpoint = Checkpoint(Shape(quantization, 2, 1, 384, 192), DEVICE)
    experts = experts_of(
        (with_uneven_outputs(checkpoint) if is_uneven else checkpoint).layer()
    )
    factors = experts.gate_up.factors
    by_output = factors is not None and factors.numel() > 2
    assert by_output == (is_uneven and quantization != "mxfp4")
    for name, projection in ("w13", experts.gate_up), ("w2", experts.down):
        stored, padded = checkpoint.matrix(name, 1), projection.widened(1)
        assert padded.numel() > stored.numel()
        ours = padded[: len(stored), : stored.shape[1]]
        torch.testing.assert_close(ours, stored, rtol=2e-7, atol=0)


@quantizations
@pytest.mark.parametrize(
    ("num_sms", "hidden", "width", "is_uneven"),
    [(132, 512, 64, False), (132, 128, 256, True), (1, 384, 192, True)],
    ids=["narrow tiles on two warps", "second product on two warps", "wide and padded"],
)
def test_kernels_equal_the_oracle(
    monkeypatch, quantization, num_sms, hidden, width, is_uneven
):
    monkeypatch.setattr(kernels, "card_limits", lambda device: (num_sms, 99 << 10))
    limit = 0.5 if quantization == "deepseek" else None
    checkpoint = Checkpoint(Shape(quantization, 2, 1, hidden, width, limit), DEVICE)
    x, _, ids = checkpoint.batch(2)
    batch = x, torch.rand(2, 1, device=DEVICE), torch.ones_like(ids)
    results = run_both(
        with_uneven_outputs(checkpoint) if is_uneven else checkpoint, *batch
    )
    for result in results:
        assert relative_error(result, checkpoint.oracle(*batch)) < CLOSE


def awkward_batch(checkpoint):
    x, topk_weights, _ = checkpoint.batch(9)
    rows = [
        [2, 0, -1],
        [-1, -1, -1],
        [0, 2, 0],
        [4, 2, 2],
        *[[-1, 0, 2]] * 4,
        [2, 0, 3],
    ]
    ids = torch.tensor(rows, device=DEVICE)
    x[1], topk_weights[ids < 0] = torch.nan, torch.nan
    return [part.T.contiguous().T for part in (x, topk_weights, ids)]


def test_shared_repeated_and_missing_experts(monkeypatch):
    if DEVICE.type == "cpu":
        monkeypatch.setattr(kernels, "multiply", Mock(wraps=kernels.multiply))
    checkpoint = Checkpoint(Shape("nvfp4", 4, 3, 128, 64), DEVICE)
    x, topk_weights, ids = awkward_batch(checkpoint)
    for result in run_both(checkpoint, x, topk_weights, ids):
        assert relative_error(result, checkpoint.oracle(x, topk_weights, ids)) < CLOSE
        assert not result[1].any()
    if DEVICE.type == "cpu":  # Three experts, each of four tiles and then two.
        assert kernels.multiply.call_count == 3 * (4 + 2)


@pytest.mark.usefixtures("cuda_kernels")
@pytest.mark.parametrize("quantization", ALL_QUANTIZATIONS)
@pytest.mark.parametrize(("tokens", "num_sms"), [(1, 132), (2, 12), (3, 4), (9, 2)])
def test_cuda_equals_the_oracle(monkeypatch, quantization, tokens, num_sms):
    """Each case gets another launch config."""
    monkeypatch.setattr(cuda, "card_limits", lambda device: (num_sms, 99 << 10))
    limit = 0.5 if quantization == "deepseek" else None
    checkpoint = Checkpoint(Shape(quantization, 4, 3, 128, 128, limit), DEVICE)
    if quantization != "fp8" and tokens > 1:
        with_uneven_outputs(checkpoint)
    experts = experts_of(checkpoint.layer())
    assert cuda.can_run(experts, 3)
    x, topk_weights, ids = batch = [part[:tokens] for part in awkward_batch(checkpoint)]
    for path in cuda, reference:
        result = path.run_experts(x, experts, ids, topk_weights)
        assert relative_error(result, checkpoint.oracle(*batch)) < 5e-3
        assert not result[1:2].any()


@pytest.mark.usefixtures("cuda_kernels")
@pytest.mark.parametrize(("tokens", "splits"), [(4, 1), (9, 2)])
def test_cuda_walks_through_many_fp8_blocks(monkeypatch, tokens, splits):
    """Each warp has more of them than it fetches ahead, and the last round is short."""
    monkeypatch.setattr(cuda, "gate_up_config", lambda *_: cuda.LaunchConfig(2))
    monkeypatch.setattr(cuda, "down_config", lambda *_: cuda.LaunchConfig(2, splits))
    checkpoint = Checkpoint(Shape("fp8", 5, 3, 384, 384), DEVICE)
    x, topk_weights, ids = batch = [part[:tokens] for part in awkward_batch(checkpoint)]
    result = cuda.run_experts(x, experts_of(checkpoint.layer()), ids, topk_weights)
    assert relative_error(result, checkpoint.oracle(*batch)) < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize("path", [kernels, cuda], ids=["Triton", "CUDA"])
@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("tokens", [1, 3, 8, 16])
def test_a_graph_follows_the_routing_and_repeats_itself(path, name, tokens, request):
    if path is cuda:
        request.getfixturevalue("cuda_kernels")
    elif SHAPES[name].quantization not in QUANTIZATIONS:
        pytest.skip("only CUDA reads FP8 experts")
    checkpoint = Checkpoint(SHAPES[name]._replace(experts=32), DEVICE)
    experts = experts_of(checkpoint.layer())
    x, topk_weights, ids = batch = checkpoint.batch(tokens)
    path.run_experts(x, experts, ids, topk_weights)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = path.run_experts(x, experts, ids, topk_weights)
    for part, new in zip(batch, checkpoint.batch(tokens), strict=True):
        part.copy_(new)
    first = path.run_experts(x, experts, ids, topk_weights)
    assert relative_error(first, checkpoint.oracle(*batch)) < CLOSE
    for _ in range(100):
        graph.replay()
        assert torch.equal(result, first)
