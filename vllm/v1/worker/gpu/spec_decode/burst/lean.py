"""Makes a loaded draft cheap to run: 8-bit weights, and a head that shortlists."""

from collections.abc import Sequence
from functools import wraps
from typing import Any

import torch
from torch import nn

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.drafters.head import ENOUGH_SCORED, ShortlistHead
from vllm.model_executor.drafters.links import Shortlist
from vllm.model_executor.kernels.burst.activations import FP8
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.sample.greedy_argmax import greedy_argmax
from vllm.v1.worker.gpu.spec_decode.burst.options import Options
from vllm.v1.worker.gpu.spec_decode.burst.proposals import ProposingSpeculator

# Adaptive verification judges a draft against this many rivals, and trees use them.
RIVALS = 16

logger = init_logger(__name__)


def logits_of(scores: torch.Tensor | Shortlist) -> torch.Tensor:
    return scores.logits if isinstance(scores, Shortlist) else scores


def weight_format(options: Options, device: torch.device) -> str:
    if device.type != "cuda":
        return "original" if options.draft_weights == "auto" else options.draft_weights
    has_fp8 = current_platform.supports_fp8()
    if options.draft_weights == "fp8" and not has_fp8:
        raise ValueError('This GPU has no FP8. Set draft_weights to "auto" or "int8".')
    if options.draft_weights == "auto":
        return "fp8" if has_fp8 else "int8"
    return options.draft_weights


class LeanSpeculator(ProposingSpeculator):
    def __init__(self, vllm_config: VllmConfig, device: torch.device):
        super().__init__(vllm_config, device)
        self.options = Options.of(self.speculative_config)
        self.weight_format = weight_format(self.options, device)
        self.heads: list[ShortlistHead] = []
        self.heads_are_stale = False

    def load_model(self, target_model: nn.Module) -> None:
        super().load_model(target_model)
        dtype = {"fp8": FP8, "int8": torch.int8}.get(self.weight_format)
        if dtype is None or not self.narrow_weights(dtype):
            self.weight_format = "original"
        by_default = self.options.draft_head == "auto" and self.device.type == "cuda"
        if (by_default or self.options.draft_head == "shortlist") and (
            self.shortlist_heads()
        ):
            self._follow_reloads()
        logger.info_once(
            "The draft runs with %s weights and a %s head.",
            self.weight_format,
            "shortlist" if self.heads else "full",
        )

    def narrow_weights(self, dtype: torch.dtype) -> int:
        """Converts what projections it can, and counts them."""
        return 0

    @property
    def tokens_wanted(self) -> int:
        """Of a shortlist, for each position."""
        if self.draft_logits is not None:
            return ENOUGH_SCORED
        return RIVALS if self.acceptance_estimator or self.options.token_trees else 1

    def shortlist_heads(self) -> bool:
        """Has a model of the base's give a `Shortlist` where it gave logits."""
        modules = list(self.model.named_modules(remove_duplicate=False))
        heads = {
            m for path, m in modules if path.endswith(("lm_head", "shared_head.head"))
        }
        full = {path: m for path, m in modules if isinstance(m, LogitsProcessor)}
        if not full or not heads:
            return False
        head = self.build_head(
            next(iter(full.values())), list(heads), self.tokens_wanted
        )
        for path in full if head else ():
            self.model.set_submodule(path, self.heads[0])
        return head is not None

    def build_head(
        self, full: LogitsProcessor, layers: Sequence[nn.Module], size: int
    ) -> ShortlistHead | None:
        head = ShortlistHead(full, self.vllm_config.model_config.get_vocab_size(), size)
        if reason := next(filter(None, map(head.why_not, layers)), None):
            logger.info_once("The draft reads its whole head, since %s.", reason)
            return None
        head.serve(layers)
        self.heads.append(head)
        return head

    def draw(
        self,
        scores: torch.Tensor | Shortlist,
        slots: torch.Tensor,
        anchors: torch.Tensor,
        depth: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if self.draft_logits is not None:
            return self.draft_logits.sample(scores, slots, anchors, depth)
        if isinstance(scores, Shortlist):  # One this short comes best first.
            return scores.tokens[:, 0]
        return greedy_argmax(scores)

    def prepare_propose(self, *args: Any, **named: Any) -> None:
        super().prepare_propose(*args, **named)
        if self.heads_are_stale:
            for head in self.heads:
                head.refresh()
            self.heads_are_stale = False

    def _follow_reloads(self) -> None:
        """A reload may be unfinished when these return, so sketches wait for a step."""

        def follow(name: str) -> None:
            call = getattr(self.model, name, lambda: None)

            @wraps(call)
            def run(*args: Any, **named: Any) -> Any:
                self.heads_are_stale = True
                return call(*args, **named)

            setattr(self.model, name, run)

        follow("load_weights")
        follow("refresh_derived_weights")  # Which the base calls for the target's.
