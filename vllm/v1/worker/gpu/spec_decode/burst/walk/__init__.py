"""A walk chooses a block's drafts from left to right, each given the one before it."""

from vllm.model_executor.drafters.links import Links, Shortlist
from vllm.v1.worker.gpu.spec_decode.burst.walk import kernel, reference
from vllm.v1.worker.gpu.spec_decode.burst.walk.inputs import Anchors, Draws, Path

__all__ = ["Anchors", "Draws", "Path", "walk"]


def walk(
    shortlist: Shortlist,
    links: Links,
    anchors: Anchors,
    draws: Draws | None,
    out: Path,
) -> None:
    """Without `draws`, every draft is its position's best candidate."""
    path = kernel if shortlist.logits.is_cuda else reference
    path.walk(shortlist, links, anchors, draws, out)
