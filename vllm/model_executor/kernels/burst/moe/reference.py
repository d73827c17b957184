"""These are the experts in plain PyTorch, which is also the path without a GPU."""

import torch
from torch.nn.functional import silu

from vllm.model_executor.kernels.burst.moe.layout import Experts


def run_experts(
    x: torch.Tensor, experts: Experts, ids: torch.Tensor, topk_weights: torch.Tensor
) -> torch.Tensor:
    hidden, width, limit = x.shape[1], experts.width, experts.limit
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids[(ids >= 0) & (ids < len(experts.down.words))].unique().tolist():
        is_chosen = ids == expert
        tokens = is_chosen.any(1)
        matrix = experts.gate_up.widened(expert)[: 2 * width, :hidden]
        gates, values = (x[tokens].float() @ matrix.T).chunk(2, 1)
        if limit is not None:
            gates, values = gates.clamp(max=limit), values.clamp(-limit, limit)
        gated = (silu(gates) * values).to(x.dtype).float()
        weight = topk_weights.float().where(is_chosen, 0)[tokens].sum(1, keepdim=True)
        down = experts.down.widened(expert)[:hidden, :width]
        total[tokens] += gated @ down.T * weight
    return total.to(x.dtype)
