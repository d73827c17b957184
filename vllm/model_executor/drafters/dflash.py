"""DFlash: the backbone under a head that scores each position on its own."""

from collections.abc import Iterable

import torch
from torch import nn

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.drafters import checkpoint
from vllm.model_executor.drafters.backbone import Backbone
from vllm.model_executor.drafters.bigram import BigramHead, Shortlist
from vllm.model_executor.drafters.description import DraftDescription
from vllm.model_executor.drafters.head import ShortlistHead
from vllm.model_executor.drafters.placement import (
    draft_quantization,
    missing_scales,
    place,
)
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.utils import maybe_prefix

logger = init_logger(__name__)


class DFlashDrafter(nn.Module):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = ""):
        super().__init__()
        assert vllm_config.speculative_config is not None
        source = vllm_config.speculative_config.draft_model_config
        self.draft = draft = DraftDescription.parse(source.hf_config)
        self.target_vocab_size = vllm_config.model_config.get_vocab_size()
        self.quantization = draft_quantization(vllm_config)
        self.model = Backbone(
            vllm_config=vllm_config,
            draft=draft,
            prefix=maybe_prefix(prefix, "model"),
            quantization=self.quantization,
        )
        self.lm_head = ParallelLMHead(
            draft.head_vocab_size,
            draft.hidden_size,
            quant_config=self.quantization if draft.has_own_head else None,
            prefix="lm_head",
        )
        self.logits_processor = LogitsProcessor(
            draft.head_vocab_size, scale=draft.logit_scale, soft_cap=draft.logit_cap
        )
        self.shortlister = LogitsProcessor(
            min(draft.head_vocab_size, self.target_vocab_size)
        )
        self.head: ShortlistHead | None = None
        self.head_input_dtype = self.model.dtype
        # A trainer's updates leave out these two tensors. They are no parameters, so
        # that sleep does not discard them.
        if (mask := checkpoint.read_mask_embedding(source, draft)) is not None:
            self.model.mask_embedding = mask.to(self.model.norm.weight)
        self.d2t = None  # Row i of a reduced head scores token i + d2t[i].
        if draft.reduces_vocabulary:
            self.d2t = torch.zeros(draft.head_vocab_size, dtype=torch.int64)
        # vLLM reads these to decide what the target lends us.
        self.has_own_embed_tokens = False
        self.has_own_lm_head = False
        # The checkpoint's names for the modules that the target has lent.
        self.borrowed: set[str] = set()
        self.is_loaded = False

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids, positions)

    def compute_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Scores by the target's token ids, -inf for those a reduced head lacks."""
        logits = self.logits_processor(self.lm_head, hidden.to(self.head_input_dtype))
        if self.d2t is not None:
            ids = self.d2t + torch.arange(len(self.d2t), device=hidden.device)
            spread = logits.new_full((len(hidden), self.draft.vocab_size), -torch.inf)
            logits = spread.index_copy_(1, ids, logits)
        return logits[:, : self.target_vocab_size]

    def get_top_tokens(self, hidden: torch.Tensor) -> torch.Tensor:
        """The argmax of `compute_logits`, without gathering it across ranks."""
        hidden = hidden.to(self.head_input_dtype)
        rows = self.logits_processor.get_top_tokens(self.lm_head, hidden)
        return rows if self.d2t is None else rows + self.d2t[rows]

    @property
    def shortlist_size(self) -> int:
        """Each tensor-parallel rank picks this many from its share of the head."""
        wanted = self.draft.bigram.shortlist if self.draft.bigram else 0
        return min(wanted, self.shortlister.vocab_size // self.lm_head.tp_size)

    def shortlist(self, hidden: torch.Tensor) -> Shortlist:
        """The best of `compute_logits`, without gathering it across ranks."""
        if self.head is not None:  # Its kernels convert both operands to fp32.
            return self.head(self.lm_head, hidden)._replace(d2t=self.d2t)
        rows, logits = self.shortlister.get_top_k_tokens(
            self.lm_head, hidden.to(self.head_input_dtype), self.shortlist_size
        )
        if cap := self.draft.logit_cap:
            logits.div_(cap).tanh_().mul_(cap)
        if self.draft.logit_scale != 1:
            logits *= self.draft.logit_scale
        return Shortlist(rows, logits, self.d2t)

    def compute_bigram(self, hidden: torch.Tensor) -> BigramHead:
        raise TypeError("DFlash scores each position on its own.")

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        """The first load must be complete. Later ones may update a few tensors."""
        names = set()
        for name, tensor in checkpoint.read_tensors(weights, self.draft):
            names.add(name)
            if name.partition(".")[0] in self.borrowed:
                logger.warning_once(
                    "The draft's update skips %s, which is the target's.", name
                )
            elif name != "d2t":
                place(self, name, tensor)
            elif self.d2t is not None:
                checkpoint.check_offsets(tensor, self.draft)
                self.d2t.copy_(tensor)
        if not self.is_loaded:
            checkpoint.check_complete(names, self.draft)
            if self.draft.is_quantized:
                checkpoint.refuse_missing(missing_scales(self, names))
            self.has_own_embed_tokens = "embed_tokens.weight" in names
            self.has_own_lm_head = any(name.startswith("lm_head.") for name in names)

    def process_weights_after_loading(self) -> None:
        """vLLM calls this after dummy weights too, which skip `load_weights`."""
        self.is_loaded = True
