"""The compiled ops that vLLM calls with no PyTorch fallback."""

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


def _route(
    scores: torch.Tensor,
    bias: torch.Tensor | None,
    renormalize: bool,
    weights: torch.Tensor,
    experts: torch.Tensor,
) -> None:
    """The bias has a say in which experts are chosen, but not in their weights."""
    chosen = (scores if bias is None else scores + bias).topk(experts.shape[1]).indices
    experts.copy_(chosen)
    weights.copy_(scores.gather(1, chosen))
    if renormalize:
        weights /= weights.sum(1, keepdim=True)


@torch.library.custom_op("_moe_C::topk_softmax", mutates_args=["weights", "experts"])
def topk_softmax(
    weights: torch.Tensor,
    experts: torch.Tensor,
    sources: torch.Tensor,
    logits: torch.Tensor,
    renormalize: bool,
    bias: torch.Tensor | None,
    is_padding: torch.Tensor | None,
) -> None:
    _route(logits.float().softmax(1), bias, renormalize, weights, experts)


@torch.library.custom_op("_moe_C::topk_sigmoid", mutates_args=["weights", "experts"])
def topk_sigmoid(
    weights: torch.Tensor,
    experts: torch.Tensor,
    sources: torch.Tensor,
    logits: torch.Tensor,
    renormalize: bool,
    bias: torch.Tensor | None,
    scale: float,
    is_padding: torch.Tensor | None,
) -> None:
    _route(logits.float().sigmoid(), bias, renormalize, weights, experts)
    weights *= scale


@torch.library.custom_op("_C::static_scaled_fp8_quant", mutates_args=["out"])
def static_scaled_fp8_quant(
    out: torch.Tensor, x: torch.Tensor, scale: torch.Tensor, group: list[int] | None
) -> None:
    """This takes one scale, or one for each row."""
    limit = torch.finfo(out.dtype).max
    out[: len(x)] = (x.float() / scale.view(-1, 1)).clamp(-limit, limit).to(out.dtype)
