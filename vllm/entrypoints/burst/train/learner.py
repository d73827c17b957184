"""What the training loop needs of a draft, whatever its method."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from speculators.losses import resolve_loss_config
from torch.nn.attention import SDPBackend, sdpa_kernel

from vllm.entrypoints.burst.train.features import Example

# It stands for the logit of a token that the target never writes. The losses would
# turn an infinite one into NaN.
NEVER = -1e4
# With fixed weights, draft k of an anchor counts exp(-k / DECAY) in the loss.
DECAY = 4.0
# cuDNN's attention would build a plan for every new shape of batch.
ATTENTION = [
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.MATH,
]


class Outcome(NamedTuple):
    """What a batch gave. Each anchor is a place from which the draft was run."""

    loss: torch.Tensor
    num_anchors: int
    num_accepted: torch.Tensor  # Drafts that equal the reply, up to the first miss.


class Learner(ABC):
    """A draft in training. Its tensors go by their public names."""

    # A batch has at most this many tokens, with padding, unless it is a single text.
    max_batch_tokens: int
    # Texts are either padded, or joined and drafted from at every token.
    joins_texts = False

    def __init__(
        self,
        weights: dict[str, torch.Tensor],
        head_tokens: torch.Tensor,
        vocab_size: int,
    ):
        """`weights` are those that learn. `head_tokens` has the token of each logit."""
        self.weights, self.head_tokens = weights, head_tokens
        self.device = device = head_tokens.device
        self.feature_scale = torch.ones((), device=device)
        size = max(vocab_size, int(head_tokens.max()) + 1)
        self._head_rows = torch.full([size], -1, device=device)
        self._head_rows[head_tokens] = torch.arange(len(head_tokens), device=device)
        on_gpu = device.type == "cuda"
        self.losses = resolve_loss_config("kl_div", "fused" if on_gpu else "eager")

    @abstractmethod
    def run(self, batch: Sequence[Example]) -> Outcome:
        """Draft from each text's anchors."""

    def named_parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        return iter(self.weights.items())

    @torch.no_grad()
    def even_out_features(self, examples: Sequence[Example], is_new: bool) -> None:
        """Train `fc` on channels of one size, since they differ several hundredfold.

        A trained draft computes what it did before, and `export` folds the scale back.
        """
        # The first token's features are far larger than any other's.
        rows = [example.features[example.prompt_length :] for example in examples]
        squares = torch.stack([x.float().square().mean(0) for x in rows]).mean(0)
        self.feature_scale = squares.clamp(min=squares.median() * 1e-4).rsqrt()
        if not is_new:
            self.weights["fc.weight"] /= self.feature_scale

    @torch.no_grad()
    def export(self) -> dict[str, torch.Tensor]:
        """The tensors that training adds to the draft's checkpoint, or replaces."""
        fc = {"fc.weight": self.weights["fc.weight"] * self.feature_scale}
        return {name: stored(x) for name, x in (self.weights | fc).items()}

    def in_head(
        self, candidates: torch.Tensor, probabilities: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Turn tokens into rows of the head. One that it lacks gets no probability."""
        rows = self._head_rows[candidates]
        return rows.clamp(min=0), probabilities * (rows >= 0)

    def target_logits(
        self, rows: torch.Tensor, probabilities: torch.Tensor
    ) -> torch.Tensor:
        """Spread the target's distribution over the whole head, as the losses want."""
        dtype = torch.bfloat16 if self.device.type == "cuda" else torch.float32
        logits = probabilities.log().clamp(min=NEVER).to(dtype)
        spread = logits.new_full((*rows.shape[:-1], len(self.head_tokens)), NEVER)
        return spread.scatter_reduce_(-1, rows, logits, "amax")


def run_batch(learner: Learner, batch: Sequence[Example]) -> Outcome:
    """A GPU computes in bf16."""
    on_gpu = learner.device.type == "cuda"
    with torch.autocast("cuda", torch.bfloat16, on_gpu), sdpa_kernel(ATTENTION):
        return learner.run(batch)


def stored(tensor: torch.Tensor) -> torch.Tensor:
    dtype = torch.bfloat16 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to(dtype).cpu().contiguous()


def trainable(
    tensors: Mapping[str, torch.Tensor], device: torch.device
) -> dict[str, torch.Tensor]:
    return {
        name: tensor.to(device, torch.float32, copy=True).requires_grad_()
        for name, tensor in tensors.items()
    }


def initial_norm(head: torch.Tensor) -> float:
    """The weight of a new draft's last norm, for logits that spread by about 1.5."""
    return 1.5 / float(torch.linalg.vector_norm(head, dim=1).float().mean())
