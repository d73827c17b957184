"""Runs the logits processors that a batch needs on its trees, in vLLM's order."""

import torch

from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.bad_words import BadWordsState
from vllm.v1.worker.gpu.sample.logit_bias import LogitBiasState
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.burst.tree.state import TokenTrees
from vllm.v1.worker.gpu.spec_decode.burst.verify.processors.admission import (
    CustomProcessors,
    PenaltySettings,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify.processors.bad_words import (
    BadWords,
    mask_bad_words,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify.processors.history import History
from vllm.v1.worker.gpu.spec_decode.burst.verify.processors.penalties import (
    penalize_rows,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify.processors.thinking import (
    Thinking,
    end_thinking,
)


class TreeProcessors:
    """It reads the state of vLLM's own processors, which serve steps with no drafts."""

    def __init__(self, sampler: Sampler, trees: TokenTrees):
        bias, penalties, bad_words, *custom = sampler.logits_processors
        assert isinstance(bias, LogitBiasState) and isinstance(bad_words, BadWordsState)
        assert penalties is sampler.penalties_state
        self.sampler, self.trees = sampler, trees.trees
        self.bias, self.bad_words = bias, bad_words
        self.custom = CustomProcessors(custom, trees.stats.has_custom_processor)
        settings = PenaltySettings(sampler.penalties_state)
        sampler.logits_processors[3:] = self.custom, settings
        self.penalties = trees.penalties = settings.penalties

    def apply(
        self, logits: torch.Tensor, batch: InputBatch, requests: slice, rows: slice
    ) -> torch.Tensor:
        """Give an fp32 copy of the `rows` of these `requests`, as processed.

        Temperature and filters are left to the verifier. With only penalties in the
        batch, this is one launch.
        """
        slots, thinking = (
            batch.idx_mapping_np[requests],
            self.sampler.thinking_budget_state,
        )
        history = self._history(
            batch.expanded_idx_mapping[rows],
            batch.expanded_local_pos[rows],
            batch.logits_indices[rows],
            batch.input_ids,
        )
        has_bias = self.bias.use_logit_bias[slots].any()
        has_custom = self.custom.is_used[slots].any()
        has_budget = thinking.enabled and thinking.use_thinking_budget[slots].any()
        if has_bias or has_custom or has_budget:
            context = LogitsContext(
                expanded_idx_mapping=history.slots,
                idx_mapping=batch.idx_mapping[requests],
                idx_mapping_np=slots,
                expanded_local_pos=history.nodes,
                input_ids=batch.input_ids[history.row_tokens],
                pos=batch.positions[history.row_tokens],
                seq_lens_upper_bound_np=batch.seq_lens_cpu_upper_bound.numpy()[
                    requests
                ],
            )

        source = logits[rows]
        out = source.new_empty(source.shape, dtype=torch.float32)
        if has_bias:
            # Logit bias, allowed ids and `min_tokens` go by a row's position alone.
            source = self.bias.apply(out.copy_(source), context)
        if not has_bias or self.sampler.penalties_state.use_penalty[slots].any():
            penalize_rows(source, out, history, self.penalties)
        if self.bad_words.num_bad_words.np[slots].any():
            mask_bad_words(out, history, self._bad_words())
        if has_custom:  # The requests that these take have chains.
            out = self.custom.apply(out, context)
        if has_budget:
            # Given no rows, vLLM only finds the markers in the accepted text.
            thinking.apply(out[:0], context)
            end_thinking(out, history, self._thinking())
        return out

    def warm_up(self, logits: torch.Tensor) -> None:
        """Compile the kernels on one row of the target's dtype, taken for a root."""
        index = logits.new_zeros(1, dtype=torch.int64)
        history = self._history(index, index.int(), index, index.int())
        out = torch.zeros_like(logits, dtype=torch.float32)
        for source in logits, out:
            penalize_rows(source, out, history, self.penalties)
        mask_bad_words(out, history, self._bad_words())
        if self.sampler.thinking_budget_state.enabled:
            end_thinking(out, history, self._thinking())

    def _history(
        self,
        slots: torch.Tensor,
        nodes: torch.Tensor,
        row_tokens: torch.Tensor,
        input_ids: torch.Tensor,
    ) -> History:
        states, trees = self.sampler.req_states, self.trees
        texts = states.all_token_ids.gpu
        return History(
            slots,
            nodes,
            row_tokens,
            input_ids,
            trees.parents,
            trees.depths,
            texts,
            states.total_len.gpu,
            trees.parents.stride(0),
            texts.stride(0),
        )

    def _bad_words(self) -> BadWords:
        state = self.bad_words
        return BadWords(
            state.bad_word_token_ids.gpu,
            state.bad_word_offsets.gpu,
            state.num_bad_words.gpu,
            self.sampler.req_states.prompt_len.gpu,
        )

    def _thinking(self) -> Thinking:
        state = self.sampler.thinking_budget_state
        return Thinking(
            state.thinking_token_budget.gpu,
            state.cached_last_start,
            state.cached_last_end,
            state.reasoning_start_token_ids,
            state.natural_reasoning_end_token_ids,
            state.reasoning_end_token_ids,
        )
