"""What the planner of trees reads, and its constants."""

from typing import NamedTuple

import torch

from vllm.triton_utils import tl
from vllm.v1.spec_decode.burst import messages

# A node has this many children: the draft's candidates, and last the lookup's.
CHILDREN = tl.constexpr(16)
# The next three were chosen with the shipped DFlash draft, on GSM8K's training split.
# A match of this many tokens is taken to go on half of the time, and the ratio of
# going on to ending grows with its length to the power of 1.5.
EVEN_MATCH = tl.constexpr(5.2)
# A draft is a little too sure of itself, and noise moves it less than its target.
SHARPNESS, NOISE_WEIGHT = tl.constexpr(0.85), tl.constexpr(0.7)
# A chain is not planned here, so each draft gets this rate, which is a guess.
CHAIN_RATE = tl.constexpr(0.75)
NUM_BINS, BINS_PER_OCTAVE = (
    tl.constexpr(messages.NUM_BINS),
    tl.constexpr(messages.BINS_PER_OCTAVE),
)


class Candidates(NamedTuple):
    """What a source offers, in one of two forms.

    Alternatives are [requests, depth, fewer than CHILDREN], with a logit for each.
    Logits that depend on the parent are [requests, depth, CHILDREN, alternatives]: a
    row for each alternative of the depth before, and last for the lookup's token.
    A continuation is [requests, drafts], with one match length for each request, and
    holds only along its own tokens.
    """

    tokens: torch.Tensor
    scores: torch.Tensor


class Beams(NamedTuple):
    """What a drafter that makes one token a pass offers, in place of `Candidates`.

    A pass has alternatives for each beam that it read, and the first pass reads only
    the root. A node that is no beam has no alternatives.
    """

    tokens: torch.Tensor  # [requests, depth, beams, fewer than CHILDREN]
    scores: torch.Tensor
    # These three are [requests, depth, beams], of what each pass chose for the next.
    parents: torch.Tensor  # among the beams that the pass read, and -1 for no beam
    chosen: torch.Tensor  # the token
    probs: torch.Tensor  # of the whole path
    num_passes: torch.Tensor  # [requests] that ran in this step


class Requests(NamedTuple):
    slots: torch.Tensor  # [requests]
    # The rest are [slots].
    is_chain: torch.Tensor
    lengths: torch.Tensor
    temperature: torch.Tensor
    seeds: torch.Tensor


class PlanStats(NamedTuple):
    """What planning counts for the budget. The last two are those of `DraftStats`."""

    num_sampled: torch.Tensor  # in [requests] 0 in a prefill, which needs no tree
    counts: torch.Tensor  # [slots, NUM_BINS] a tree's nodes up to each bin
    prob_histogram: torch.Tensor
    lookup_masks: torch.Tensor
