"""Divides a GPU's memory between the engine and the trainer."""

from dataclasses import dataclass, replace
from typing import Self, cast

import torch

from vllm.config import ModelConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.burst.train.drafts import Draft
from vllm.platforms import current_platform

GIB = 1 << 30
# The engine gives at least this many bytes of features at a time. With more texts to
# sort, a batch has less padding.
ROUND_BYTES = GIB // 2
MAX_MODEL_LEN = 8192
# Memory allowing, a step's anchors are in this range. Large steps keep the GPU busy,
# so they grow once a pass over the replies would take more than STEPS_AN_EPOCH.
MIN_ANCHORS, MAX_ANCHORS, STEPS_AN_EPOCH = 1024, 4096, 256
CPU_ANCHORS = 256
# A step takes at most this many anchors from a text. More would spread the cost of
# reading its context further, but would leave the step with fewer texts.
TEXT_ANCHORS = 128
FEW_REQUESTS = 32
# This is the default `max_num_seqs` of vLLM's `LLM` class on its largest cards.
MANY_REQUESTS = 1024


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
        token_bytes = cast(torch.dtype, target.dtype).itemsize * size * (num_taps + 1)
        if not current_platform.is_cuda():
            round_tokens = min(ROUND_BYTES // token_bytes, 8 * CPU_ANCHORS)
            return cls(num_gpus, CPU_ANCHORS, round_tokens)
        total, count = current_platform.get_device_total_memory(), draft.num_parameters
        activations = max(total // 10, total // 4 - 16 * count)
        round_bytes = max(ROUND_BYTES, activations // 16)
        anchors = _share_of_each_gpu(MAX_ANCHORS, num_gpus)
        anchors = max(min(anchors, activations // draft.anchor_bytes), 32)
        # A parameter has its fp32 value and two moments. Its bf16 copy and the
        # activations are freed as the backward pass makes the fp32 gradients.
        needed = 12 * count + max(4 * count, 2 * count + anchors * draft.anchor_bytes)
        needed += 6 * round_bytes
        if num_ranks > 1:  # The trainer has its own embedding and head.
            needed += 4 * size * target.get_vocab_size()
        if needed > 0.9 * total:
            raise ValueError(
                f"Training this draft takes about {needed / GIB:.0f} GiB beside the "
                f"target, and the GPU has {total / GIB:.0f} GiB."
            )
        round_tokens = min(round_bytes // token_bytes, 64 * anchors * num_gpus)
        return cls(num_gpus, anchors, round_tokens, 0.95 - needed / total)

    @property
    def text_anchors(self) -> int:
        """A step has several texts, since a text's anchors are much alike."""
        return min(TEXT_ANCHORS, self.step_anchors // 4)

    def for_replies(self, num_anchors: int) -> Self:
        """Shrink the step if the replies, which have `num_anchors` in all, are few."""
        wanted = max(MIN_ANCHORS, num_anchors // STEPS_AN_EPOCH)
        share = _share_of_each_gpu(wanted, self.num_gpus)
        return replace(self, step_anchors=min(self.step_anchors, share))

    def leave_room(self, arguments: EngineArgs) -> EngineArgs:
        shares = filter(None, (arguments.gpu_memory_utilization, self.engine_share))
        return replace(arguments, gpu_memory_utilization=min(shares, default=None))


def _share_of_each_gpu(anchors: int, num_gpus: int) -> int:
    """The GPUs share a step, but each has enough of it for a few whole texts."""
    return min(anchors, max(anchors // num_gpus, 4 * TEXT_ANCHORS))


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


def capture_all_decode_batches(arguments: EngineArgs) -> None:
    """Extend vLLM's CUDA graphs to `max_num_seqs`, unless the user chose sizes."""
    config = arguments.compilation_config
    users_sizes = (
        arguments.cudagraph_capture_sizes,
        arguments.max_cudagraph_capture_size,
        config.cudagraph_capture_sizes,
        config.max_cudagraph_capture_size,
        config.decode_cudagraph_capture_request_sizes,
        config.max_decode_cudagraph_capture_requests,
    )
    if all(each is None for each in users_sizes):
        most = arguments.max_num_seqs or MANY_REQUESTS
        config.max_decode_cudagraph_capture_requests = most
