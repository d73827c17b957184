"""These are the verifier's inputs and outputs. Kernels take the tuples whole."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch

from vllm.triton_utils import tl
from vllm.v1.worker.gpu.sample.states import SamplingStates

# A sampled draft is drawn from at most this many tokens. The number is a guess.
MAX_CANDIDATES = 64
# A logit of +inf counts as this value. Only -inf and NaN mask a token.
FP32_MAX = tl.constexpr(torch.finfo(torch.float32).max)
# The residual keeps at least this fraction of each token's probability p. Where
# rounding would empty it, the draw is then from p, which has no masked token.
MIN_RESIDUAL = tl.constexpr(1e-30)


class Batch(NamedTuple):
    """A request has a row of logits for its newest token and one for each draft."""

    row_starts: torch.Tensor  # [requests + 1]
    slots: torch.Tensor  # [requests]
    input_ids: torch.Tensor  # [tokens] a draft of -1 ends the request's drafts
    positions: torch.Tensor  # [tokens]
    row_tokens: torch.Tensor | None = None  # [rows] None: rows are tokens
    # Given together, they mark the requests that are still in their prefill.
    seq_lens: torch.Tensor | None = None  # [requests]
    prefill_lens: torch.Tensor | None = None  # [slots]

    def part(self, requests: slice) -> "Batch":
        """Returns a batch of these requests, whose rows index the same logits."""
        return self._replace(
            row_starts=self.row_starts[requests.start : requests.stop + 1],
            slots=self.slots[requests],
            seq_lens=None if self.seq_lens is None else self.seq_lens[requests],
        )


class SamplingTensors(NamedTuple):
    """The sampling parameters are indexed by request slot."""

    temperature: torch.Tensor
    top_k: torch.Tensor  # off at the vocabulary's size and above
    top_p: torch.Tensor
    min_p: torch.Tensor
    seeds: torch.Tensor

    @classmethod
    def of(cls, states: SamplingStates) -> Self:
        return cls(*(getattr(states, name).gpu for name in cls._fields))

    @classmethod
    def neutral(cls, slots: int, device: torch.device) -> Self:
        """Returns settings under which every slot is greedy, with no filter."""
        zeros = torch.zeros(slots, dtype=torch.float32, device=device)
        top_k = torch.full_like(zeros, torch.iinfo(torch.int32).max, dtype=torch.int32)
        return cls(zeros, top_k, zeros + 1, zeros.clone(), zeros.long())


class Proposals(NamedTuple):
    """Each draft was drawn from this. Both are [slots, K, MAX_CANDIDATES]."""

    tokens: torch.Tensor  # -1 where unused
    probs: torch.Tensor


@dataclass(frozen=True)
class VerifyConfig:
    """These options of the verifier are fixed for an engine."""

    num_drafts: int
    block: bool = False
    fp64: bool = False
    # [num_drafts] chance of accepting a draft given the ones before, whatever it is.
    synthetic_rates: torch.Tensor | None = None


@dataclass(frozen=True)
class BatchKinds:
    """The flags say which kinds of request a batch has, and so which kernels run."""

    greedy: bool
    unfiltered: bool
    filtered: bool
    # The logits already have temperature and filters applied.
    processed: bool = False

    @classmethod
    def of(
        cls, states: SamplingStates, slots: np.ndarray, vocab_size: int, processed: bool
    ) -> Self:
        sampled = slots[states.temperature.np[slots] != 0]
        filtered = 0
        if len(sampled) and not processed:
            has_filter = states.top_k.np[sampled] < vocab_size
            has_filter |= states.top_p.np[sampled] < 1
            has_filter |= states.min_p.np[sampled] > 0
            filtered = int(np.count_nonzero(has_filter))
        greedy, unfiltered = len(sampled) < len(slots), filtered < len(sampled)
        return cls(greedy, unfiltered, filtered > 0, processed)


class Verdict(NamedTuple):
    tokens: torch.Tensor  # [requests, K + 1] -1 after the last
    num_sampled: torch.Tensor  # [requests] 0 in the middle of a prefill
    num_rejected: torch.Tensor  # [requests]
