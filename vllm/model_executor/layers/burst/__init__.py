"""Small-batch kernels for a quantized target's linear layers and experts."""

import torch

from vllm.config import ModelConfig
from vllm.config.burst.options import Options
from vllm.model_executor.layers.burst import measured


def use_small_batch_kernels(
    model: torch.nn.Module, config: ModelConfig, options: Options
) -> None:
    """Each kind imports vLLM's quantized backends, which other engines need not."""

    def wanted_shapes(option: bool | str, table: dict) -> dict[tuple, int] | None:
        """Return None for every shape, and an empty table for none."""
        if option == "auto":
            return measured.winning_shapes(table) if config.quantization else {}
        return None if option else {}

    if (shapes := wanted_shapes(options.small_batch_experts, measured.EXPERTS)) != {}:
        from vllm.model_executor.layers.burst import experts

        experts.attach(model, shapes)
    if (shapes := wanted_shapes(options.small_batch_linear, measured.LINEAR)) != {}:
        from vllm.model_executor.layers.burst import linear

        linear.attach(model, options.linear_crossover, shapes)
