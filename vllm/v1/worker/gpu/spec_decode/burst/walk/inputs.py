"""What a walk takes and gives, beside the drafter's shortlist and links."""

from typing import NamedTuple

import torch

from vllm.v1.worker.gpu.spec_decode.burst.verify import Proposals, Settings


class Anchors(NamedTuple):
    """Where each walk starts, each [requests]. Only `slots` must be contiguous."""

    tokens: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor  # -1 for padding, whose drafts are 0


class Draws(NamedTuple):
    """Sample under `settings`, and record in `proposals` what was sampled from."""

    settings: Settings
    proposals: Proposals
    fp64: bool


class Path(NamedTuple):
    """Buffers for at least as many requests as there are."""

    tokens: torch.Tensor  # [requests, K]
    scores: torch.Tensor  # [requests * K, candidates] logits plus the links taken
