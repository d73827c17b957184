"""Has the reference drafter draft along recorded replies, under any wiring."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from vllm.config import ModelConfig
from vllm.entrypoints.burst.doctor.recording import Lent, Recording
from vllm.model_executor.drafters import checkpoint
from vllm.model_executor.drafters.description import DraftDescription
from vllm.model_executor.drafters.reference import ReferenceDrafter
from vllm.model_executor.model_loader.weight_utils import (
    download_weights_from_hf,
    safetensors_weights_iterator,
)
from vllm.v1.worker.gpu.spec_decode.burst.drafting.select_path import (
    Anchors,
    SelectedPath,
)
from vllm.v1.worker.gpu.spec_decode.burst.drafting.select_path.reference import (
    select_path,
)

BLOCKS_A_PASS = 32


@dataclass(frozen=True, eq=False)
class Wiring:
    """All that a checkpoint says about how to run its tensors."""

    draft: DraftDescription
    sample_from_anchor: bool
    # None for the mask token's own row of the embedding.
    mask_embedding: torch.Tensor | None


def read_draft(source: ModelConfig, downloads: str | None) -> dict[str, torch.Tensor]:
    """Every tensor, under the name that it was saved with."""
    folder = source.model
    if not Path(folder).is_dir():
        folder = download_weights_from_hf(
            folder, downloads, ["*.safetensors"], source.revision
        )
    if not (files := checkpoint.safetensors_files(Path(folder))):
        raise ValueError("it reads only safetensors files")
    return dict(safetensors_weights_iterator(files, use_tqdm_on_load=False))


class Replay:
    def __init__(self, own: Mapping[str, torch.Tensor], lent: Lent, depth: int):
        self.depth, device = depth, lent.tensors["lm_head.weight"].device
        self.table_scale = 1.0 if "embed_tokens.weight" in own else lent.embedding_scale
        self.tensors = {
            name: x.to(device, torch.float32 if x.is_floating_point() else None)
            for name, x in {**lent.tensors, **own}.items()
        }
        self.accepted = cache(self._accepted)

    def _accepted(self, wiring: Wiring, recording: Recording) -> list[int]:
        """How many drafts are right, from each anchor of the reply."""
        drafter, counts = self._drafter(wiring), []
        anchors = recording.text.anchors(self.depth)
        for hidden, text in self._blocks(drafter, wiring, recording, anchors):
            right = self._choose(drafter, hidden, text[:, 0]) == text[:, 1:]
            counts += right.cumprod(1).sum(1).tolist()
        return counts

    def closeness(
        self, wiring: Wiring, recordings: Sequence[Recording], blocks: int
    ) -> float:
        """The right tokens' reciprocal ranks, summed over a few blocks of each reply.

        It is smoother than acceptance. A likelihood would reward a wiring that only
        makes a wrong draft less sure of itself. Only the texts' own tokens are ranked,
        which spares most of the head.
        """
        drafter, total = self._drafter(wiring), 0.0
        tokens = drafter.head_tokens
        seen = torch.isin(tokens, torch.cat([each.tokens for each in recordings]))
        head = self.tensors["lm_head.weight"][seen]
        for recording in recordings:
            anchors = recording.text.anchors(self.depth)
            anchors = anchors[:: max(1, len(anchors) // blocks)][:blocks]
            for hidden, text in self._blocks(drafter, wiring, recording, anchors):
                logits = hidden[:, :4] @ head.T
                right = tokens[seen] == text[:, 1:5, None]
                own = logits.where(right, -torch.inf).amax(2, keepdim=True)
                total += float((logits < own).logical_not().sum(2).reciprocal().sum())
        return total

    def _drafter(self, wiring: Wiring) -> ReferenceDrafter:
        return ReferenceDrafter(
            wiring.draft, self.tensors, wiring.mask_embedding, self.table_scale
        )

    def _blocks(
        self,
        drafter: ReferenceDrafter,
        wiring: Wiring,
        recording: Recording,
        anchors: range,
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """The rows that predict, and each block's anchor with the right tokens."""
        if not anchors:
            return
        tokens, depth = recording.tokens, self.depth
        contexts = drafter.read(recording.features(wiring.draft))
        width = depth + (not wiring.sample_from_anchor)
        for part in tokens.new_tensor(anchors).split(BLOCKS_A_PASS):
            hidden = drafter.run_blocks(contexts, tokens, part, width)
            yield hidden[:, -depth:], tokens.unfold(0, depth + 1, 1)[part]

    def _choose(
        self, drafter: ReferenceDrafter, hidden: torch.Tensor, first: torch.Tensor
    ) -> torch.Tensor:
        if drafter.draft.bigram is None:
            return drafter.head_tokens[drafter.logits(hidden).argmax(2)]
        shortlist, bigram = drafter.path_inputs_of(hidden.flatten(0, 1))
        tokens = first.new_empty(hidden.shape[:2])
        unused = torch.zeros_like(first)
        path = SelectedPath(tokens, torch.empty_like(shortlist.logits))
        select_path(shortlist, bigram, Anchors(first, unused, unused), None, path)
        return tokens
