"""DFlash: the backbone under a head that scores each position on its own."""

from collections.abc import Iterable

import torch
from torch import nn

from vllm.config import VllmConfig
from vllm.model_executor.drafters import checkpoint
from vllm.model_executor.drafters.backbone import Backbone
from vllm.model_executor.drafters.description import DraftDescription
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm.model_executor.models.utils import maybe_prefix

# A checkpoint's projection: the fused one that holds it, and where.
FUSED: dict[str, tuple[str, str | int]] = {
    "q_proj": ("qkv_proj", "q"),
    "k_proj": ("qkv_proj", "k"),
    "v_proj": ("qkv_proj", "v"),
    "gate_proj": ("gate_up_proj", 0),
    "up_proj": ("gate_up_proj", 1),
}


class DFlashDrafter(nn.Module):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = ""):
        super().__init__()
        assert vllm_config.speculative_config is not None
        self.source = vllm_config.speculative_config.draft_model_config
        self.draft = draft = DraftDescription.parse(self.source.hf_config)
        self.target_vocab_size = vllm_config.model_config.get_vocab_size()
        self.model = Backbone(
            vllm_config=vllm_config, draft=draft, prefix=maybe_prefix(prefix, "model")
        )
        self.lm_head = ParallelLMHead(
            draft.head_vocab_size,
            draft.hidden_size,
            prefix=maybe_prefix(prefix, "lm_head"),
        )
        self.logits_processor = LogitsProcessor(
            draft.head_vocab_size, scale=draft.logit_scale, soft_cap=draft.logit_cap
        )
        # Row i of a reduced head scores token i + d2t[i].
        self.d2t = None
        if draft.reduces_vocabulary:
            offsets = torch.zeros(draft.head_vocab_size, dtype=torch.int64)
            self.d2t = nn.Parameter(offsets, requires_grad=False)
        # The base reads these to decide what the target lends us.
        self.has_own_embed_tokens = False
        self.has_own_lm_head = False
        self.is_loaded = False

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids, positions)

    def compute_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Scores by the target's token ids, -inf for those a reduced head lacks."""
        logits = self.logits_processor(self.lm_head, hidden)
        if self.d2t is not None:
            ids = self.d2t + torch.arange(len(self.d2t), device=hidden.device)
            spread = logits.new_full((len(hidden), self.draft.vocab_size), -torch.inf)
            logits = spread.index_copy_(1, ids, logits)
        return logits[:, : self.target_vocab_size]

    def get_top_tokens(self, hidden: torch.Tensor) -> torch.Tensor:
        """The argmax of `compute_logits`, without gathering it across ranks."""
        rows = self.logits_processor.get_top_tokens(self.lm_head, hidden)
        return rows if self.d2t is None else rows + self.d2t[rows]

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        """The first load must be complete. Later ones may update a few tensors."""
        names = set()
        for name, tensor in checkpoint.read_tensors(weights, self.draft):
            names.add(name)
            if name != "d2t" or self.d2t is not None:
                self._load_tensor(name, tensor)
        embedding = checkpoint.read_mask_embedding(self.source, self.draft)
        if not self.is_loaded:
            checkpoint.check_complete(names, self.draft)
            self.has_own_embed_tokens = "embed_tokens.weight" in names
            self.has_own_lm_head = "lm_head.weight" in names
            self.is_loaded = True
            if embedding is not None:
                place = torch.empty_like(self.model.norm.weight)
                self.model.mask_embedding = nn.Parameter(place, requires_grad=False)
        if embedding is not None:
            self._load_tensor("mask_embedding", embedding)

    def _load_tensor(self, name: str, tensor: torch.Tensor) -> None:
        parts, shard = name.split("."), []
        if len(parts) > 1 and parts[-2] in FUSED:
            parts[-2], where = FUSED[parts[-2]]
            shard.append(where)
        owner = self if parts[0] in ("lm_head", "d2t") else self.model
        parameter = owner.get_parameter(".".join(parts))
        load = getattr(parameter, "weight_loader", default_weight_loader)
        load(parameter, tensor, *shard)
