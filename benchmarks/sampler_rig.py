"""Stock's rejection sampler or ours, with a batch to verify and no model."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch

from vllm.config import VllmConfig
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.burst.drafting.proposals import ProposalCache
from vllm.v1.worker.gpu.spec_decode.burst.verify.sampler import BurstRejectionSampler
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
from vllm.v1.worker.gpu.states import RequestState

PROMPT = list(range(32))
ZIPF_TOKENS = 1024


def model_like_logits(count, depth, vocab, device, flat=False, draft_noise=1.0):
    """A target's [count, depth + 1, vocab] logits and a draft's guess of them, in bf16.

    Over a Gaussian floor, the likeliest tokens follow a power law that gives the
    first from 40% to 98% of the mass. The draft's error grows with depth.
    """
    generator = torch.Generator(device).manual_seed(0)
    source = dict(generator=generator, device=device)
    target = torch.randn(count, depth + 1, vocab, **source) * (0.05 if flat else 2)
    if not flat:
        ranks = torch.arange(1, min(ZIPF_TOKENS, vocab // 4) + 1, device=device)
        slopes = 1.5 + 4.5 * torch.rand(count, depth + 1, 1, **source)
        where = torch.rand(target.shape, **source).topk(len(ranks)).indices
        target.scatter_reduce_(2, where, 24 - slopes * ranks.log(), "amax")
    error = draft_noise * (1 + 0.1 * torch.arange(depth, device=device)[:, None])
    draft = target[:, :-1] + error * torch.randn(count, depth, vocab, **source)
    return target.bfloat16(), draft.bfloat16()


class Rig:
    def __init__(self, ours, guess, params, sampled_drafts=False, method="standard"):
        """`guess` is the draft's logits, and `params` has an entry for each request."""
        (count, depth, vocab), device = guess.shape, guess.device
        self.ours, self.guess, width = ours, guess, depth + 1
        requests = RequestState(count, 256, count * width, depth, vocab, device)
        sampler = Sampler(
            VllmConfig(), count, vocab, device, requests, num_speculative_tokens=width
        )
        spec = SimpleNamespace(
            num_speculative_tokens=depth,
            rejection_sample_method=method,
            draft_sample_method="probabilistic" if sampled_drafts else "greedy",
            enable_adaptive_verification=False,
            fly_entropy_threshold=0.0,
            fly_entropy_top_k=0,
            target_model_config=SimpleNamespace(head_dtype=guess.dtype),
        )
        kind = BurstRejectionSampler if ours else RejectionSampler
        self.verifier, self.states = (
            kind(sampler, spec, device),
            sampler.sampling_states,
        )
        requests.free_indices.reverse()
        for slot, request in enumerate(params):
            requests.add_request(str(slot), len(PROMPT), PROMPT, len(PROMPT), 200)
            sampler.add_request(slot, request)
        requests.apply_staged_writes()
        sampler.apply_staged_writes()

        self.cache = None
        if sampled_drafts and ours:
            self.cache = ProposalCache(count, depth, False, device)
            self.cache.refresh_settings(self.states)
        elif sampled_drafts:
            self.cache = DraftLogitsCache(
                count, depth, vocab, dtype=guess.dtype, fill=0.0, device=device
            )
        rows = torch.arange(count * width, device=device)
        batch = InputBatch.make_dummy(
            count, len(rows), InputBuffers(count, len(rows), device)
        )
        self.batch = replace(
            batch,
            expanded_idx_mapping=rows // width,
            expanded_local_pos=(rows % width).int(),
            logits_indices=rows,
            cu_num_logits=batch.query_start_loc,
            cu_num_logits_np=np.arange(count + 1, dtype=np.int32) * width,
            num_draft_tokens=count * depth,
        )
        self.batch.seq_lens.fill_(len(PROMPT) + width)
        self.draft(0)

    def draft(self, step):
        """Draw drafts as the side's own speculator does. Each step has fresh noise."""
        batch, (count, depth, _) = self.batch, self.guess.shape
        batch.positions.copy_(len(PROMPT) + 2 * depth * step + batch.expanded_local_pos)
        positions, logits = batch.positions.view(count, -1), self.guess.flatten(0, 1)
        if self.cache is None:
            drafts = logits.argmax(-1)
        elif self.ours:
            drafts = self.cache.sample(logits, batch.idx_mapping, positions[:, 0])
        else:
            drafts = gumbel_sample(
                logits,
                batch.idx_mapping.repeat_interleave(depth),
                self.states.temperature.gpu,
                self.states.seeds.gpu,
                positions[:, :-1].flatten(),
                apply_temperature=True,
                is_drafting=True,
                logits_cache=self.cache.values,
                logits_cache_col=batch.expanded_local_pos[:depth].repeat(count),
            )
        batch.input_ids.view(count, -1)[:, 1:] = drafts.view(count, depth)

    def verify(self, logits):
        return self.verifier(logits.flatten(0, 1), self.batch, self.cache)

    @property
    def draft_bytes(self):
        tensors = [self.cache.values]
        if self.ours:
            tensors = [*self.cache.proposals, *self.cache.settings]
        return sum(tensor.nbytes for tensor in tensors)
