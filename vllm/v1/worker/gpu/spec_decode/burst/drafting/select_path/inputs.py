"""`select_path` takes and gives these, beside the shortlist and the bigram head."""

from typing import NamedTuple

import torch

from vllm.v1.worker.gpu.spec_decode.burst.verify import Proposals, SamplingTensors


class Anchors(NamedTuple):
    """A request's path starts after this token. Only `slots` must be contiguous."""

    tokens: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor  # -1 for padding, whose drafts are 0


class DraftSampling(NamedTuple):
    """Drafts are sampled under `settings`, and `proposals` records their q."""

    settings: SamplingTensors
    proposals: Proposals
    fp64: bool


class SelectedPath(NamedTuple):
    """Paths go to these buffers, which may have room for more requests."""

    tokens: torch.Tensor  # [requests, K]
    scores: torch.Tensor  # [requests * K, candidates] logits plus bigram scores
