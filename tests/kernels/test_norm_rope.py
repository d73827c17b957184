import pytest
import torch

from tests.support import DEVICE, relative_error
from vllm.model_executor.kernels.burst.cache_write import (
    Rotation,
    norm_rope_reference,
    norm_rope_triton,
)


@pytest.mark.parametrize("neox", [True, False])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 8e-3)]
)
@pytest.mark.parametrize(
    ("layers", "q_heads", "k_heads", "dim", "rotary"),
    [(1, 9, 3, 64, 64), (3, 0, 2, 128, 128), (1, 5, 1, 96, 24), (2, 0, 1, 192, 64)],
)
def test_kernel_equals_reference(
    layers, q_heads, k_heads, dim, rotary, dtype, tolerance, neox
):
    torch.manual_seed(0)

    def random(*shape):
        return torch.randn(shape).to(DEVICE, dtype)

    heads = random(layers, 5, q_heads + 2 * k_heads, dim)
    positions = torch.tensor([0, 39, 7, 7, 21], device=DEVICE)
    rotation = Rotation(
        random(dim), random(layers, dim), random(40, rotary), positions, 1e-6, neox
    )
    arguments = heads, rotation, k_heads
    ours, expected = norm_rope_triton(*arguments), norm_rope_reference(*arguments)
    assert [x.shape for x in ours] == [x.shape for x in expected]
    assert relative_error(torch.cat(ours, 2), torch.cat(expected, 2)) < tolerance
