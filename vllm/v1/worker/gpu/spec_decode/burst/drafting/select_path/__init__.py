"""Chooses a block's drafts from left to right, each given the one before it."""

from vllm.model_executor.drafters.bigram import BigramHead, Shortlist
from vllm.v1.worker.gpu.spec_decode.burst.drafting.select_path import kernel, reference
from vllm.v1.worker.gpu.spec_decode.burst.drafting.select_path.inputs import (
    Anchors,
    DraftSampling,
    SelectedPath,
)

__all__ = ["Anchors", "DraftSampling", "SelectedPath", "select_path"]


def select_path(
    shortlist: Shortlist,
    bigram: BigramHead,
    anchors: Anchors,
    draws: DraftSampling | None,
    out: SelectedPath,
) -> None:
    """Without `draws`, every draft is its position's best candidate."""
    path = kernel if shortlist.logits.is_cuda else reference
    path.select_path(shortlist, bigram, anchors, draws, out)
