"""Sends trees to the scheduler, which has the grammars, and applies their masks."""

import numpy as np
import torch

from vllm.triton_utils import triton
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.spec_decode.burst.guides import TreeGrammarOutput
from vllm.v1.spec_decode.burst.messages import SKIP_SHIFT
from vllm.v1.worker.gpu import structured_outputs
from vllm.v1.worker.gpu.buffer_utils import UvaBufferPool
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.utils import DraftTokensHandler


class TreeDraftsHandler(DraftTokensHandler):
    """Adds each node's parent to its token, as `SKIP_SHIFT` describes."""

    def __init__(self, parents: torch.Tensor):
        super().__init__(parents.device)
        self.parents = parents[:, 1:]
        self.previous = torch.arange(self.parents.shape[1], device=parents.device)

    def set_draft_tokens(
        self, input_batch: InputBatch, draft_tokens: torch.Tensor
    ) -> None:
        if input_batch.has_structured_output_reqs:
            skipped = self.previous - self.parents[input_batch.idx_mapping]
            above = skipped[:, : draft_tokens.shape[1]] << SKIP_SHIFT
            draft_tokens = draft_tokens | above  # A draft of -1 stays as it is.
        super().set_draft_tokens(input_batch, draft_tokens)


class NodeMaskWorker(structured_outputs.StructuredOutputsWorker):
    """Takes masks that nodes share, where vLLM takes K + 1 for each request."""

    def __init__(self, vocab_size: int, mask_stride: int):
        super().__init__(vocab_size, mask_stride)
        self.mask_rows = UvaBufferPool(1, torch.int32)
        # The runner leaves the step's message here, since vLLM passes on only a part.
        self.output: GrammarOutput | None = None

    def apply_grammar_bitmask(
        self,
        logits: torch.Tensor,
        input_batch: InputBatch,
        grammar_req_ids: list[str],
        grammar_bitmask: np.ndarray,
    ) -> None:
        if not isinstance(self.output, TreeGrammarOutput):  # vLLM has filled these.
            arguments = logits, input_batch, grammar_req_ids, grammar_bitmask
            return super().apply_grammar_bitmask(*arguments)
        indices = {req_id: index for index, req_id in enumerate(input_batch.req_ids)}
        places: list[int] = []
        rows: list[int] = []
        for req_id, nodes in zip(grammar_req_ids, self.output.rows, strict=True):
            first = indices[req_id] * self.mask_stride
            places += [first + node for node in nodes]
            rows += nodes.values()
        if not places:
            return
        distinct = self.grammar_bitmask.copy_to_gpu(grammar_bitmask)
        masks = distinct.index_select(0, self.mask_rows.copy_to_gpu(np.array(rows)))
        width = logits.shape[1]
        # The kernel skips the nodes that the budget has cut.
        structured_outputs._apply_grammar_bitmask_kernel[
            lambda meta: (len(places), triton.cdiv(width, meta["BLOCK_SIZE"]))
        ](
            logits,
            logits.stride(0),
            self.logits_indices.copy_to_uva(places),
            input_batch.cu_num_logits,
            masks,
            masks.stride(0),
            width,
            MASK_STRIDE=self.mask_stride,
        )
