"""Trains DFlash, DFlash2 and DSpark drafts, through the reference drafter."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from speculators.losses import dflash_loss_decay, dpace_loss_decay
from torch.nn.utils.rnn import pad_sequence

from vllm.entrypoints.burst.doctor.replay import Wiring
from vllm.entrypoints.burst.train.features import Example, Tables
from vllm.entrypoints.burst.train.learner import (
    DECAY,
    Learner,
    Outcome,
    initial_norm,
    trainable,
)
from vllm.model_executor.drafters.bigram import BigramHead, BigramKind, bigram_query
from vllm.model_executor.drafters.checkpoint import tensor_shapes
from vllm.model_executor.drafters.description import DraftDescription
from vllm.model_executor.drafters.reference import ReferenceDrafter

FROZEN = "embed_tokens.weight", "lm_head.weight", "d2t"
# These start at zero, so that a new head or convolution changes no draft at first.
STARTS_AT_ZERO = "bias", "kernel_projection.weight", "successor_codebook", "w2.weight"
# A wrong draft scales its own weight in the loss, and the later drafts', by this.
MISS_WEIGHT = 0.3
# Smaller groups of blocks would leave the attention kernel's tiles partly empty.
MIN_GROUP_ROWS = 256


class BlockLearner(Learner):
    max_batch_tokens = 32_768

    def __init__(
        self,
        wiring: Wiring,
        depth: int,
        tensors: Mapping[str, torch.Tensor],
        tables: Tables,
    ):
        """What `tensors` lack is borrowed from the target, or starts from nothing."""
        draft, device = wiring.draft, tables.head.device
        self.depth, self.width = depth, depth + (not wiring.sample_from_anchor)
        frozen = {
            "embed_tokens.weight": tables.embedding,
            "lm_head.weight": tables.head[: draft.head_vocab_size],
        }
        for name in tensors.keys() & FROZEN:
            dtype = None if name == "d2t" else tables.head.dtype
            frozen[name] = tensors[name].to(device, dtype)
        learned = {
            name: tensors[name] if name in tensors else _initial(name, shape, tables)
            for name, shape in learned_shapes(draft).items()
        }
        weights = trainable(learned, device)
        self.drafter = ReferenceDrafter(
            draft,
            frozen | weights,
            wiring.mask_embedding,
            1.0 if "embed_tokens.weight" in tensors else tables.embedding_scale,
        )
        super().__init__(weights, self.drafter.head_tokens, len(tables.head))

    def run(self, batch: Sequence[Example]) -> Outcome:
        tokens, features, candidates, probabilities = (
            pad_sequence([getattr(each, name) for each in batch], batch_first=True)
            for name in ("tokens", "features", "candidates", "probabilities")
        )
        starts, lengths = torch.tensor(
            [(each.prompt_length, len(each.candidates)) for each in batch]
        ).T[..., None]
        # The padding's anchors lie beyond every reply.
        anchors = pad_sequence(
            [torch.tensor(each.anchors) for each in batch],
            batch_first=True,
            padding_value=tokens.shape[1],
        )
        # `places` has each block's anchor and drafts, counted from the reply's start.
        places = anchors[..., None] + torch.arange(self.depth + 1)
        inside = (places < lengths[..., None])[..., 1:]
        num_anchors = int(inside[..., 0].sum())
        places = places.minimum(lengths[..., None] - 1).to(self.device)
        starts, inside = starts.to(self.device), inside.to(self.device)
        texts = torch.arange(len(batch), device=self.device)[:, None, None]

        contexts = self.drafter.read(features * self.feature_scale)
        hidden = self._run_blocks(contexts, tokens, starts + places[..., 0])
        blocks = tokens[texts, starts[..., None] + places].flatten(0, 1)
        drafted, inside = (texts, places[..., 1:]), inside.flatten(0, 1)
        rows, shares = self.in_head(
            candidates[drafted].flatten(0, 1), probabilities[drafted].flatten(0, 1)
        )
        losses, hits, confidence_inputs = self._score(
            hidden[:, :, -self.depth :].flatten(0, 1), blocks, rows, shares
        )
        loss = _weighted_mean(losses, position_weights(hits, inside))
        if self.drafter.draft.confidence_inputs:
            loss = loss + self._confidence_loss(confidence_inputs, hits, inside)
        return Outcome(loss, num_anchors, (hits & inside).cumprod(1).sum())

    def _run_blocks(
        self, contexts: list[torch.Tensor], tokens: torch.Tensor, anchors: torch.Tensor
    ) -> torch.Tensor:
        """Run a text's blocks in groups, each with its own copy of the context.

        Attention also computes its masked scores, and behind a short text most of
        those are between different blocks.
        """
        num_texts, num_anchors = anchors.shape
        rows = num_anchors * self.width
        num_groups = max(rows // max(tokens.shape[1] // 2, MIN_GROUP_ROWS), 1)
        padded = torch.cat([anchors, anchors[:, : -num_anchors % num_groups]], 1)
        hidden = self.drafter.run_blocks(
            [each.repeat_interleave(num_groups, 1) for each in contexts],
            tokens.repeat_interleave(num_groups, 0),
            padded.view(num_texts * num_groups, -1),
            self.width,
        )
        return hidden.view(num_texts, -1, *hidden.shape[2:])[:, :num_anchors]

    def _score(
        self,
        hidden: torch.Tensor,
        blocks: torch.Tensor,
        rows: torch.Tensor,
        shares: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Give each draft's loss, whether it is right, and the confidence head's input.

        A bigram head is given the right previous token. After a wrong one, nothing more
        is accepted anyway.
        """
        drafter, draft = self.drafter, self.drafter.draft
        logits, losses = drafter.logits(hidden), hidden.new_zeros(())
        confidence_inputs = hidden
        if draft.bigram is None:
            chosen = logits.argmax(2)
        else:
            shortlist, head = drafter.shortlist(logits), drafter.bigram_head(hidden)
            known = blocks[:, :-1].clamp(max=len(head.previous) - 1)
            previous = F.embedding(known, head.previous)
            queries = _queries(head, previous) * head.scale
            if head.kind == BigramKind.SELECTOR:
                # The backbone learns to fill the shortlist, and this to rank it.
                following = F.embedding(shortlist.rows, head.following)
                scores = shortlist.logits + (following * queries[:, :, None]).sum(3)
                is_same = shortlist.rows[..., None] == rows[:, :, None]
                wanted = (is_same * shares[:, :, None]).sum(3)
                losses = -(wanted * scores.float().log_softmax(2)).sum(2)
            else:
                logits = logits + F.linear(queries, head.following[: logits.shape[2]])
                scores = logits.detach().gather(2, shortlist.rows)
                confidence_inputs = torch.cat([hidden, previous], 2)
            chosen = shortlist.rows.gather(2, scores.argmax(2, keepdim=True))[..., 0]
        divergence, _ = self.losses["kl_div"]
        losses = losses + divergence(logits, self.target_logits(rows, shares)) * (
            shares.sum(2)
        )
        return losses, self.head_tokens[chosen] == blocks[:, 1:], confidence_inputs

    def _confidence_loss(
        self, inputs: torch.Tensor, hits: torch.Tensor, inside: torch.Tensor
    ) -> torch.Tensor:
        """Train DSpark's confidence head to predict whether each draft is right.

        Positions have fixed weights here. `position_weights` favours the hits, which
        would make the head overconfident.
        """
        confidence = F.linear(
            inputs[..., : self.drafter.draft.confidence_inputs].detach(),
            *(self.weights[f"confidence_head.proj.{n}"] for n in ("weight", "bias")),
        )
        losses = F.binary_cross_entropy_with_logits(
            confidence[..., 0].float(), hits.float(), reduction="none"
        )
        offsets = torch.arange(self.depth, device=self.device)
        decay = dflash_loss_decay(offsets, DECAY, sample_from_anchor=True)
        return _weighted_mean(losses, inside * decay)


def position_weights(hits: torch.Tensor, inside: torch.Tensor) -> torch.Tensor:
    """Weigh each draft by the accepted tokens that depend on it: [blocks, K].

    These are the weights of D-PACE, with hits in place of the draft's confidence. Fixed
    weights would also train on what follows a miss, which is never accepted.
    """
    weights = dpace_loss_decay(
        pos_idx=torch.arange(hits.shape[1]),
        loss_mask=inside,
        block_size=hits.shape[1],
        dpace_alpha=MISS_WEIGHT,
        # It takes exp(-loss) as the confidence, which is then 1 for a hit and else 0.
        elementwise_loss=-hits.float().log().view(1, -1),
    )
    return weights.view_as(hits)


def _weighted_mean(losses: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (losses * weights).sum() / weights.sum()


def learned_shapes(draft: DraftDescription) -> dict[str, tuple[int, ...]]:
    return {n: shape for n, shape in tensor_shapes(draft).items() if n not in FROZEN}


def _queries(head: BigramHead, previous: torch.Tensor) -> torch.Tensor:
    queries, state = [], None
    for position, row in enumerate(previous.unbind(1)):
        context = None if head.context is None else head.context[:, position]
        query, state = bigram_query(head, row, context, state)
        queries.append(query)
    return torch.stack(queries, 1)


def _initial(name: str, shape: tuple[int, ...], tables: Tables) -> torch.Tensor:
    tensor = torch.zeros(shape)
    if name == "norm.weight":
        return tensor.fill_(initial_norm(tables.head))
    if name.endswith("norm.weight"):
        return tensor.fill_(1)
    if name.endswith("base_kernel"):
        tensor[:, 0] = 1
    elif name.endswith(("predecessor_codebook", "w1.weight")):
        # Tokens that the target embeds alike start with rows that are alike.
        embedding = tables.embedding[: len(tensor)]
        mixing = torch.randn(embedding.shape[1], shape[1]).to(embedding)
        rows = (embedding @ mixing).float()
        tensor[: len(rows)] = (rows - rows.mean(0)) / rows.std(0)
    elif not name.endswith(STARTS_AT_ZERO):
        tensor.normal_(0, min(0.02, shape[-1] ** -0.5))
    return tensor
