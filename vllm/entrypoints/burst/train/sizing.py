"""Divides a GPU's memory between the engine and the trainer."""

from dataclasses import dataclass, replace
from typing import Self, cast

import torch

from vllm.config import ModelConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.burst.train.drafts import Draft
from vllm.platforms import current_platform

GIB = 1 << 30
# The engine gives features for this many bytes of tokens at a time.
ROUND_BYTES = GIB // 2
MAX_MODEL_LEN = 8192
# The most anchors in a step. A new draft has more text, and gains from large batches.
NEW_ANCHORS, TUNING_ANCHORS, CPU_ANCHORS = 4096, 1024, 256
# More anchors in a text would spread the cost of its prefill further, but attention
# among their blocks grows with the square.
TEXT_ANCHORS = 128
FEW_REQUESTS = 32


@dataclass(frozen=True)
class Sizes:
    num_gpus: int  # Those that train the draft.
    step_anchors: int  # On each of them.
    round_tokens: int
    # The share of the GPU that is left for the engine.
    engine_share: float | None = None

    @classmethod
    def of(
        cls, draft: Draft, target: ModelConfig, num_ranks: int, num_gpus: int
    ) -> Self:
        size, num_taps = target.get_hidden_size(), len(draft.taps.layers)
        round_tokens = ROUND_BYTES // (
            cast(torch.dtype, target.dtype).itemsize * size * (num_taps + 1)
        )
        if not current_platform.is_cuda():
            return cls(num_gpus, CPU_ANCHORS, min(round_tokens, 8 * CPU_ANCHORS))
        total, count = current_platform.get_device_total_memory(), draft.num_parameters
        activations = max(total // 10, total // 4 - 16 * count)
        anchors = TUNING_ANCHORS if draft.original else NEW_ANCHORS
        # The GPUs share a step, but each has enough of it for a few whole texts.
        anchors = min(anchors, max(anchors // num_gpus, 4 * TEXT_ANCHORS))
        anchors = max(min(anchors, activations // draft.anchor_bytes), 32)
        # A parameter has its fp32 value and two moments. Its bf16 copy and the
        # activations are freed as the backward pass makes the fp32 gradients.
        needed = 12 * count + max(4 * count, 2 * count + anchors * draft.anchor_bytes)
        needed += 6 * ROUND_BYTES
        if num_ranks > 1:  # The trainer has its own embedding and head.
            needed += 4 * size * target.get_vocab_size()
        if needed > 0.9 * total:
            raise ValueError(
                f"Training this draft takes about {needed / GIB:.0f} GiB beside the "
                f"target, and the GPU has {total / GIB:.0f} GiB."
            )
        round_tokens = min(round_tokens, 64 * anchors * num_gpus)
        return cls(num_gpus, anchors, round_tokens, 0.95 - needed / total)

    @property
    def text_anchors(self) -> int:
        """A step has several texts, since a text's anchors are much alike."""
        return min(TEXT_ANCHORS, self.step_anchors // 4)

    def leave_room(self, arguments: EngineArgs) -> EngineArgs:
        shares = filter(None, (arguments.gpu_memory_utilization, self.engine_share))
        return replace(arguments, gpu_memory_utilization=min(shares, default=None))


def count_training_gpus(arguments: EngineArgs, asked: int | None) -> int:
    """Under Ray or on several nodes, the engine's other GPUs may be out of reach."""
    is_local = arguments.distributed_executor_backend in (None, "mp")
    count = arguments.tensor_parallel_size if is_local and arguments.nnodes == 1 else 1
    if asked and asked > count:
        raise ValueError(
            f"--draft-gpus is {asked}, but the most is {count}. The draft trains on "
            "the GPUs of --tensor-parallel-size, or on one under Ray or --nnodes."
        )
    return asked or count


def with_training_defaults(arguments: EngineArgs, target: ModelConfig) -> EngineArgs:
    """The cache is small beside the trainer, and vLLM's defaults may not fit in it.

    It must hold one request of the longest length, and each request's recurrent state.
    """
    length = arguments.max_model_len or min(target.max_model_len, MAX_MODEL_LEN)
    arguments = replace(arguments, max_model_len=length)
    if target.is_hybrid or target.is_attention_free or not current_platform.is_cuda():
        return replace(arguments, max_num_seqs=arguments.max_num_seqs or FEW_REQUESTS)
    return arguments
