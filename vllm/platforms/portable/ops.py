"""The two compiled ops that stock's drafters call with no PyTorch fallback."""

import torch


@torch.library.custom_op("_C::rms_norm", mutates_args=["out"])
def rms_norm(
    out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor | None, eps: float
) -> None:
    out.copy_(torch.rms_norm(x.float(), x.shape[-1:], eps=eps))
    if weight is not None:
        # A weight of two dimensions has a row for each x[i].
        out.view(weight.numel() // x.shape[-1], -1, x.shape[-1]).mul_(
            weight[..., None, :]
        )


@torch.library.custom_op("_C::rotary_embedding", mutates_args=["query", "key"])
def rotary_embedding(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor | None,
    head_size: int,
    cos_sin: torch.Tensor,
    is_neox: bool,
) -> None:
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    turned = RotaryEmbedding.forward_static(
        positions, query, key, head_size, cos_sin.shape[-1], cos_sin, is_neox
    )
    for tensor, result in zip((query, key), turned, strict=True):
        if tensor is not None and result is not None:
            tensor.copy_(result)
