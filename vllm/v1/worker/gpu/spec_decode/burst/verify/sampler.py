"""Our verifier behind vLLM's rejection sampler interface."""

from itertools import pairwise, product

import numpy as np
import torch

from vllm.config import SpeculativeConfig
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.input_batch import InputBatch, get_num_sampled_and_rejected
from vllm.v1.worker.gpu.metrics.logits import get_num_nans
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.burst.drafting.proposals import ProposalCache
from vllm.v1.worker.gpu.spec_decode.burst.step_timer import StepTimer
from vllm.v1.worker.gpu.spec_decode.burst.tree.state import TokenTrees
from vllm.v1.worker.gpu.spec_decode.burst.verify import (
    Batch,
    BatchKinds,
    SamplingTensors,
    Verdict,
    VerifyConfig,
    verify,
    warm_up,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify.processors.pipeline import (
    TreeProcessors,
)
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import (
    RejectionSampler,
    gather_draft_sampled,
    get_max_chunk_logits,
)

# With trees, the verifier's scratch has room for 63 rows a request, which is 3 MB.
# It takes this many requests at a time, so that the scratch stays under 200 MB.
MAX_REQS_PER_CALL = 64


class BurstRejectionSampler(RejectionSampler):
    """Verifies raw logits. Only a logits processor makes it take an fp32 copy."""

    def __init__(
        self,
        sampler: Sampler,
        spec: SpeculativeConfig,
        device: torch.device,
        trees: TokenTrees | None = None,
        timer: StepTimer | None = None,
    ):
        super().__init__(sampler, spec, device)
        self.trees, self.timer = trees, timer
        # vLLM sizes the KV cache by the warm-up's peak, where trees have more logits
        # than stock has. With half of its limit for the fp32 copy, ours is no higher.
        vocab_size = sampler.sampling_states.vocab_size
        self.max_processed_rows = get_max_chunk_logits(vocab_size) // 2
        self.rule = VerifyConfig(
            num_drafts=self.num_speculative_steps,
            block=self.use_block_verification,
            fp64=sampler.use_fp64_gumbel,
            synthetic_rates=self.synthetic_conditional_rates,
        )
        # The kernels apply top-k, top-p and min-p themselves. Without those,
        # `may_mask_logits` marks exactly the requests that have a processor.
        vars(sampler.sampling_states)["masks_logits"] = lambda slot: False
        if device.type == "cuda":
            warm_up(
                self.rule,
                sampler.sampling_states.vocab_size,
                spec.target_model_config.head_dtype,
                spec.draft_sample_method == "probabilistic",
                device,
            )
        if trees:
            self.processors = TreeProcessors(sampler, trees)
            self._prepare_draws(trees, spec.target_model_config.head_dtype)

    def __call__(
        self,
        logits: torch.Tensor,
        input_batch: InputBatch,
        draft_logits: DraftLogitsCache | None = None,
    ) -> SamplerOutput:
        if self.timer:
            self.timer.begin("verify")
        sampler, slots = self.sampler, input_batch.idx_mapping_np
        prefill_lens = sampler.req_states.prefill_len.gpu
        if self.trees:
            drawn = self._draw_after_each(logits, input_batch)
            if not self._returns_processed_logits(slots):
                return self._accept_paths(self.trees, logits, input_batch, drawn)
            input_batch = self.trees.as_chains(input_batch, logits, drawn)

        has_processor = sampler.may_mask_logits[slots]
        mixed = has_processor.any()
        if self._returns_processed_logits(slots) or (
            mixed and not self._can_split(has_processor)
        ):
            return super().__call__(logits, input_batch, draft_logits)

        batch = Batch(
            input_batch.cu_num_logits,
            input_batch.idx_mapping,
            input_batch.input_ids,
            input_batch.positions,
            input_batch.logits_indices,
            input_batch.seq_lens,
            prefill_lens,
        )
        verdict = self._run(logits, batch, slots, draft_logits, processed=False)
        if mixed:
            requests = np.flatnonzero(has_processor)
            verdict = self._redo_processed(
                verdict, requests, logits, input_batch, draft_logits
            )
        return SamplerOutput(
            sampled_token_ids=verdict.tokens,
            logprobs_tensors=self._get_logprobs_tensors(
                verdict.tokens,
                verdict.num_sampled,
                logits,
                input_batch.cu_num_logits,
                input_batch.cu_num_logits_np,
                input_batch.expanded_idx_mapping,
                sampler.get_logprobs_dims(slots),
            ),
            num_nans=get_num_nans(logits) if sampler.compute_nans else None,
            num_sampled=verdict.num_sampled,
            num_rejected=verdict.num_rejected,
        )

    def _prepare_draws(self, trees: TokenTrees, dtype: torch.dtype) -> None:
        states = self.sampler.sampling_states
        device, rows = trees.is_chain.device, trees.buffers.nodes.numel()
        self.one_row_each = torch.arange(rows + 1, dtype=torch.int32, device=device)
        if device.type != "cuda":
            return
        # One request with no rows compiles the draws of every kind.
        ints = torch.zeros(2, dtype=torch.int32, device=device)
        batch = Batch(ints, ints[:1].long(), ints, ints.long(), ints.long())
        logits = torch.zeros(1, states.vocab_size, dtype=dtype, device=device)
        self.processors.warm_up(logits)
        for source, index in product((logits, logits.float()), range(3)):
            self._draw(source, batch, BatchKinds(index == 0, index == 1, index == 2))

    def needs_rows_on_host(self, slots: np.ndarray, num_rows: int) -> bool:
        """Say whether the host must know how many of the rows each request has."""
        return self._returns_processed_logits(slots) or (
            self._is_processed_in_parts(slots, num_rows)
        )

    def _returns_processed_logits(self, slots: np.ndarray) -> bool:
        """Say whether the output needs logits after temperature and filters."""
        sampler = self.sampler
        return sampler.return_sampling_mask or (
            sampler.logprobs_mode in PROCESSED_LOGPROBS_MODES
            and sampler.get_logprobs_dims(slots) is not None
        )

    def _is_processed_in_parts(self, slots: np.ndarray, num_rows: int) -> bool:
        """Say whether one fp32 copy of the rows would exceed the limit for it."""
        return num_rows > self.max_processed_rows and bool(
            self.sampler.may_mask_logits[slots].any()
        )

    def _draw_after_each(self, logits: torch.Tensor, batch: InputBatch) -> torch.Tensor:
        """Draw from each row the token that plain decoding would, after its node."""
        if not self._is_processed_in_parts(batch.idx_mapping_np, len(logits)):
            return self._draw_part(logits, batch, slice(None), slice(None))
        starts = batch.cu_num_logits_np
        step = max(self.max_processed_rows // int(np.diff(starts).max()), 1)
        bounds = pairwise([*range(0, batch.num_reqs, step), batch.num_reqs])
        parts = [(slice(a, b), slice(starts[a], starts[b])) for a, b in bounds]
        return torch.cat([self._draw_part(logits, batch, *part) for part in parts])

    def _draw_part(
        self, logits: torch.Tensor, batch: InputBatch, requests: slice, rows: slice
    ) -> torch.Tensor:
        slots = batch.idx_mapping_np[requests]
        if self.sampler.may_mask_logits[slots].any():
            logits = self.processors.apply(logits, batch, requests, rows)
        else:
            logits = logits[rows]
        alone = Batch(
            self.one_row_each[: len(logits) + 1],
            batch.expanded_idx_mapping[rows],
            batch.input_ids,
            batch.positions,
            batch.logits_indices[rows],
        )
        kinds = BatchKinds.of(
            self.sampler.sampling_states, slots, logits.shape[1], False
        )
        return self._draw(logits, alone, kinds)

    def _draw(
        self, logits: torch.Tensor, rows: Batch, kinds: BatchKinds
    ) -> torch.Tensor:
        settings = SamplingTensors.of(self.sampler.sampling_states)
        rule = VerifyConfig(1, fp64=self.rule.fp64)
        return verify(logits, rows, settings, None, rule, kinds).tokens[:, 0]

    def _accept_paths(
        self,
        trees: TokenTrees,
        logits: torch.Tensor,
        batch: InputBatch,
        drawn: torch.Tensor,
    ) -> SamplerOutput:
        sampler, logprobs = self.sampler, None
        num_nans = get_num_nans(logits) if sampler.compute_nans else None
        verdict = trees.accept(batch, drawn, sampler.req_states.prefill_len.gpu)
        if logprobs_dims := sampler.get_logprobs_dims(batch.idx_mapping_np):
            trees.compact_rows(logits, batch.cu_num_logits)
            logprobs = self._get_logprobs_tensors(
                verdict.tokens,
                verdict.num_sampled,
                logits,
                batch.cu_num_logits,
                batch.cu_num_logits_np,
                batch.expanded_idx_mapping,
                logprobs_dims,
            )
        # Where requests share a budget, only the device knows where each one's begin.
        logprobs = logprobs and logprobs._replace(
            cu_num_generated_tokens=None,
            cu_num_generated_tokens_tensor=batch.cu_num_logits,
        )
        return SamplerOutput(
            sampled_token_ids=verdict.tokens,
            logprobs_tensors=logprobs,
            num_nans=num_nans,
            num_sampled=verdict.num_sampled,
            num_rejected=verdict.num_rejected,
        )

    def _can_split(self, has_processor: np.ndarray) -> bool:
        """Say whether the requests with processors can form one smaller batch."""
        # Under adaptive verification the host does not know the rows of a request.
        if self.enable_adaptive_verification or has_processor.all():
            return False
        max_rows = has_processor.sum() * (self.rule.num_drafts + 1)
        return bool(max_rows <= self.max_processed_rows)

    def _run(
        self,
        logits: torch.Tensor,
        batch: Batch,
        slots: np.ndarray,
        draft_logits: DraftLogitsCache | None,
        processed: bool,
    ) -> Verdict:
        assert draft_logits is None or isinstance(draft_logits, ProposalCache)
        states = self.sampler.sampling_states
        settings, count = SamplingTensors.of(states), len(slots)
        proposals = draft_logits.proposals if draft_logits else None

        def run(part: Batch, its_slots: np.ndarray) -> Verdict:
            kinds = BatchKinds.of(states, its_slots, logits.shape[1], processed)
            return verify(logits, part, settings, proposals, self.rule, kinds)

        if not self.trees or count <= MAX_REQS_PER_CALL:
            return run(batch, slots)
        bounds = pairwise([*range(0, count, MAX_REQS_PER_CALL), count])
        parts = [run(batch.part(slice(a, b)), slots[a:b]) for a, b in bounds]
        return Verdict(*map(torch.cat, zip(*parts, strict=True)))

    def _redo_processed(
        self,
        verdict: Verdict,
        requests: np.ndarray,
        logits: torch.Tensor,
        batch: InputBatch,
        draft_logits: DraftLogitsCache | None,
    ) -> Verdict:
        """Verify `requests` again on their processed logits."""
        prefill_lens = self.sampler.req_states.prefill_len.gpu
        counts = np.diff(batch.cu_num_logits_np)[requests]
        starts = np.append(0, counts.cumsum()).astype(np.int32)
        shifts = np.repeat(batch.cu_num_logits_np[requests] - starts[:-1], counts)
        rows = async_tensor_h2d(shifts + np.arange(starts[-1]), logits.device)
        chosen = async_tensor_h2d(requests, logits.device)
        row_slots = batch.expanded_idx_mapping[rows]
        row_depths = batch.expanded_local_pos[rows]
        input_ids, positions = gather_draft_sampled(
            batch.input_ids,
            batch.positions,
            batch.logits_indices[rows],
            row_slots,
            row_depths,
            prefill_lens,
        )
        _, verdict.tokens[chosen], verdict.num_sampled[chosen] = self._verify(
            logits[rows],
            draft_logits,
            input_ids,
            positions,
            async_tensor_h2d(starts, logits.device),
            batch.idx_mapping[chosen],
            batch.idx_mapping_np[requests],
            row_slots,
            row_depths,
            batch.seq_lens_cpu_upper_bound.numpy()[requests],
        )
        counted = get_num_sampled_and_rejected(
            verdict.num_sampled,
            batch.seq_lens,
            batch.cu_num_logits,
            batch.idx_mapping,
            prefill_lens,
        )
        return Verdict(verdict.tokens, *counted)

    def _verify(
        self,
        logits: torch.Tensor,
        draft_logits: DraftLogitsCache | None,
        draft_sampled: torch.Tensor,
        pos: torch.Tensor,
        cu_num_logits: torch.Tensor,
        idx_mapping: torch.Tensor,
        idx_mapping_np: np.ndarray,
        expanded_idx_mapping: torch.Tensor,
        expanded_local_pos: torch.Tensor,
        seq_lens_upper_bound_np: np.ndarray,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Apply vLLM's processing, and then verify its result."""
        logits = self.sampler.apply_sampling_params(
            logits,
            expanded_idx_mapping=expanded_idx_mapping,
            idx_mapping=idx_mapping,
            idx_mapping_np=idx_mapping_np,
            pos=pos,
            input_ids=draft_sampled,
            expanded_local_pos=expanded_local_pos,
            seq_lens_upper_bound_np=seq_lens_upper_bound_np,
        )
        batch = Batch(cu_num_logits, idx_mapping, draft_sampled, pos)
        verdict = self._run(logits, batch, idx_mapping_np, draft_logits, processed=True)
        return logits, verdict.tokens, verdict.num_sampled
