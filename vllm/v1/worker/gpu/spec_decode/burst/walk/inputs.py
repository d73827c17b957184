"""A walk takes and gives these, beside the drafter's shortlist and links."""

from typing import NamedTuple

import torch

from vllm.v1.worker.gpu.spec_decode.burst.verify import Proposals, Settings


class Anchors(NamedTuple):
    """A request's walk starts after this token. Only `slots` must be contiguous."""

    tokens: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor  # -1 for padding, whose drafts are 0


class Draws(NamedTuple):
    """Drafts are sampled under `settings`, and `proposals` records their q."""

    settings: Settings
    proposals: Proposals
    fp64: bool


class Path(NamedTuple):
    """A walk writes to these buffers, which may have room for more requests."""

    tokens: torch.Tensor  # [requests, K]
    scores: torch.Tensor  # [requests * K, candidates] logits plus the links taken
