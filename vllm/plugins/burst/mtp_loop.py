"""Our loop over one MTP layer. The base picks its CUDA graphs and builds metadata."""

from typing import Any

import torch

from vllm.config import VllmConfig
from vllm.v1.worker.gpu.spec_decode.burst.mtp import BurstMTPSpeculator
from vllm.v1.worker.gpu.spec_decode.burst.next_pass import Drawn, NextPass, advance


class LoopedMTPSpeculator(BurstMTPSpeculator):
    """Every method's `inputs` are the base's for a pass of the layer."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device):
        super().__init__(vllm_config, device)
        # Apart, so that each is aligned alike.
        depths = range(self.num_speculative_steps)
        self.depths = [torch.tensor(depth, device=device) for depth in depths]
        self.one_row_each = torch.arange(self.max_num_reqs + 1, device=device).int()

    def _copy_request_inputs(
        self, count: int, slots: torch.Tensor, *settings: Any, dummy_run: bool = False
    ) -> None:  # type: ignore[override]
        """Our drafts take their sampling settings from the proposals' own copy."""
        if dummy_run or self.acceptance_estimator:
            super()._copy_request_inputs(count, slots, *settings, dummy_run=dummy_run)  # type: ignore[misc]
        else:
            self.idx_mapping[:count], self.idx_mapping[count:] = slots, -1

    def _prefill(  # type: ignore[override]
        self, count: int, *inputs: Any, skip_sample: bool = False, **named: Any
    ) -> None:
        """The layer reads all of the target's rows, and drafts from the last."""
        output, feedback = self._run_model(*inputs, **named)
        if not skip_sample:
            last = self.last_token_indices[:count]
            rows, positions = output[last], self.input_buffers.positions[last]
            anchors = positions if self.draft_logits is None else positions + 1
            fed = rows if feedback is output else feedback[last]
            self._draw_and_advance(rows, fed, positions, anchors, self.depths[0])

    def _prepare_decode_inputs(  # type: ignore[override]
        self, batch: Any, num_rejected: torch.Tensor, count: int, *unused: Any
    ) -> None:
        torch.clamp(
            self.one_row_each, max=count, out=self.input_buffers.query_start_loc
        )

    def _fused_multi_step_decode(  # type: ignore[override]
        self,
        count: int,
        rows: int,
        metadata: dict[str, Any] | None,
        *inputs: Any,
        num_speculative_steps: int | None = None,
    ) -> None:
        """All later passes, which one CUDA graph can hold."""
        if num_speculative_steps is None:
            inputs, num_speculative_steps = inputs[:-1], inputs[-1]
        buffers = self.input_buffers
        for depth in self.depths[1:num_speculative_steps]:
            if metadata is not None:
                self.block_tables.compute_slot_mappings(
                    self.idx_mapping[:count],
                    buffers.query_start_loc[: count + 1],
                    buffers.positions[:count],
                    rows,
                )
                self._update_draft_decode_metadata(metadata, count)
            self._pass(depth, count, rows, metadata, *inputs)

    def _decode(self, *inputs: Any, **unused: Any) -> None:  # type: ignore[override]
        """One later pass, where the host must build the metadata between them."""
        self._pass(self.current_draft_step, *inputs[:6])

    def _pass(self, depth: torch.Tensor, count: int, *inputs: Any) -> None:
        self._prepare_eplb_forward(count)
        output, feedback = (x[:count] for x in self._run_model(*inputs))
        positions, anchors = self.input_buffers.positions, self.sample_src_positions
        self._draw_and_advance(
            output, feedback, positions[:count], anchors[:count], depth
        )

    def _draw_and_advance(
        self,
        output: torch.Tensor,
        feedback: torch.Tensor,
        positions: torch.Tensor,
        anchors: torch.Tensor,
        depth: torch.Tensor,
    ) -> None:
        slots, buffers = self.idx_mapping[: len(output)], self.input_buffers
        tokens = self.sample_draft(
            output,
            anchors,
            slots,
            self.temperature,
            self.seeds,
            depth,
            self.draft_logits,
        )
        following = NextPass(
            self.draft_tokens,
            buffers.input_ids,
            buffers.positions,
            self.sample_src_positions,
            buffers.seq_lens,
            self.hidden_states,
            self.max_model_len_gpu,
        )
        advance(Drawn(tokens, positions, feedback, depth), following)
