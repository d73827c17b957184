"""The verifier alone decides the output. docs/verifier.md has the algorithm."""

import torch

from vllm.v1.worker.gpu.spec_decode.burst.verify import reference
from vllm.v1.worker.gpu.spec_decode.burst.verify.inputs import (
    MAX_CANDIDATES,
    Batch,
    BatchKinds,
    Proposals,
    SamplingTensors,
    Verdict,
    VerifyConfig,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels import launch
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels.launch import warm_up

__all__ = [
    "MAX_CANDIDATES",
    "Batch",
    "BatchKinds",
    "Proposals",
    "SamplingTensors",
    "Verdict",
    "VerifyConfig",
    "sample_drafts",
    "verify",
    "warm_up",
]


def verify(
    logits: torch.Tensor,
    batch: Batch,
    settings: SamplingTensors,
    proposals: Proposals | None,
    rule: VerifyConfig,
    kinds: BatchKinds,
) -> Verdict:
    """Accept a prefix of each request's drafts, and add one token of the target's.

    Without `proposals`, the drafts are taken to have been chosen greedily.
    """
    path = launch if logits.is_cuda else reference
    return path.verify(logits, batch, settings, proposals, rule, kinds)


def sample_drafts(
    logits: torch.Tensor,  # [requests * K, vocabulary]
    slots: torch.Tensor,  # [requests] -1 for padding
    anchors: torch.Tensor,  # [requests] position of the token before the drafts
    settings: SamplingTensors,
    proposals: Proposals,
    fp64: bool,
    depth: torch.Tensor | None = None,  # a scalar, on the device
    names: torch.Tensor | None = None,  # like `logits`: the token of each
) -> torch.Tensor:
    """Draw a token from each row, and record in `proposals` what it was drawn from.

    With `depth`, a request has a single row: the one for that draft. With `names`,
    a row has the logits of those token ids only.
    """
    path = launch if logits.is_cuda else reference
    return path.sample_drafts(
        logits, slots, anchors, settings, proposals, fp64, depth, names
    )
