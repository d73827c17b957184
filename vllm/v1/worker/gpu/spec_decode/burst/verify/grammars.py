"""Applies grammar masks for chains of the draft's depth, where vLLM's K is higher."""

import numpy as np
import torch

from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker


class ChainGrammarWorker(StructuredOutputsWorker):
    def apply_grammar_bitmask(
        self,
        logits: torch.Tensor,
        input_batch: InputBatch,
        grammar_req_ids: list[str],
        grammar_bitmask: np.ndarray,
    ) -> None:
        """The scheduler sends masks of this stride, but vLLM's warm-up sends K + 1."""
        masks = grammar_bitmask[: len(grammar_req_ids) * self.mask_stride]
        super().apply_grammar_bitmask(logits, input_batch, grammar_req_ids, masks)
