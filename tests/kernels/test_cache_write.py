import pytest
import torch

from tests.support import DEVICE, relative_error
from vllm.model_executor.kernels.burst.activations import FP8
from vllm.model_executor.kernels.burst.cache_write import (
    Destination,
    Rotation,
    cache_write_reference,
    cache_write_triton,
)


def write_inputs(layers, q_heads, dim, dtype, cache_dtype, device=DEVICE):
    torch.manual_seed(0)

    def random(*shape):
        return torch.randn(shape).to(device, dtype)

    positions = torch.tensor([0, 39, 7, 7, 21], device=device)
    slots = torch.tensor([3, -1, 17, 0, 9, 5], device=device)
    rotation = Rotation(
        random(dim),
        random(layers, dim),
        random(40, dim // 2),
        positions,
        1e-6,
        layers > 1,
    )
    destinations = [
        Destination(
            random(4, 6, 3, 2 * dim).to(cache_dtype).transpose(1, 2),
            slots.roll(layer),
            *torch.tensor([0.5 + layer, 0.002], device=device),
        )
        for layer in range(layers)
    ]
    return random(layers, 5, q_heads + 6, dim), rotation, destinations


@pytest.mark.parametrize("cache_dtype", [torch.float16, FP8])
@pytest.mark.parametrize(("layers", "q_heads", "dim"), [(1, 9, 64), (3, 0, 96)])
def test_kernel_equals_reference(layers, q_heads, dim, cache_dtype):
    results = []
    q_scale = torch.tensor(0.3, device=DEVICE) if cache_dtype == FP8 else None
    for write in (cache_write_triton, cache_write_reference):
        inputs = write_inputs(layers, q_heads, dim, torch.float16, cache_dtype)
        before = torch.cat([layer.cache.float() for layer in inputs[2]])
        queries = write(*inputs, 0.7, q_scale)
        after = torch.cat([layer.cache.float() for layer in inputs[2]])
        results.append(((after != before).any(3), *after.chunk(2, 3), queries.float()))
    (touched, *ours), (expected_touched, *expected) = results
    assert touched.equal(expected_touched) and touched.any()
    # The interpreter rounds to FP8 its own way.
    tolerance = 0.15 if cache_dtype == FP8 and DEVICE.type == "cpu" else 5e-3
    for a, b in zip(ours, expected, strict=True):
        assert not a.numel() or relative_error(a, b) < tolerance
