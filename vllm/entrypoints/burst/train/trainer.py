"""The training loop. It ends by the clock, or when the replies are used up."""

import math
import time
from collections.abc import Iterator, Sequence
from random import Random

import torch
from safetensors.torch import load_file
from tqdm import tqdm

from vllm.entrypoints.burst.train import batches
from vllm.entrypoints.burst.train.drafts import Draft
from vllm.entrypoints.burst.train.features import Example, FeatureSource
from vllm.entrypoints.burst.train.job import Job
from vllm.entrypoints.burst.train.learner import run_batch
from vllm.entrypoints.burst.train.optimizers import Recipe
from vllm.entrypoints.burst.train.progress import Progress
from vllm.entrypoints.burst.train.replicas import Batch, Replicas, Setup
from vllm.entrypoints.burst.train.replies import BY_THE_CLOCK, refuse_empty
from vllm.entrypoints.burst.train.reply_log import ReplyLog
from vllm.entrypoints.burst.train.sizing import Sizes
from vllm.entrypoints.burst.train.workspace import Workspace

# Training ends once it has drafted from each token of the replies this many times.
MAX_EPOCHS = 6
# The learning curve has this many points, but no two within a few steps.
NUM_POINTS, MIN_STEPS_A_POINT = 10, 20
# A large draft gets fewer points, so that saving it takes about this share of the run.
SAVING_SHARE = 0.1
# The learning rate rises for this many steps, or this part of a short run.
WARM_UP_STEPS, WARM_UP_SHARE = 20, 0.2
# The learning rate falls to zero over this last part of the run.
DECAY_SHARE = 0.7


class Trainer:
    def __init__(
        self,
        job: Job,
        draft: Draft,
        sizes: Sizes,
        source: FeatureSource,
        workspace: Workspace,
        replicas: Replicas,
        log: ReplyLog,
        validation_log: ReplyLog,
    ):
        sizes = sizes.for_replies(log.num_anchors)
        self.draft, self.sizes, self.source = draft, sizes, source
        self.workspace, self.log = workspace, log
        refuse_empty(self.log, "training")
        self.progress = Progress.load(workspace.latest_weights)
        trained = load_file(workspace.latest_weights) if self.progress.curve else {}
        seed = source.llm.model_config.seed + self.progress.num_steps
        self.rng = Random(seed)
        torch.manual_seed(seed)
        self.replicas, tables = replicas, source.tables()
        self.learner = draft.learner(trained, tables, self.log)

        replies = validation_log.shuffled(Random(0))
        self.validation = source.examples(
            next(batches.rounds(replies, sizes.round_tokens))
        )
        if not all(each.features.isfinite().all() for each in self.validation):
            raise ValueError(
                "The target's hidden states are not finite, so its replies are wrong "
                "too. Try another --dtype, with another --out."
            )
        self.learner.even_out_features(self.validation, not (draft.original or trained))
        recipe = Recipe(draft, self.learner, log.num_anchors)
        rate = job.learning_rate or self.progress.learning_rate or recipe.default_rate()
        self.progress.learning_rate, self.progress.minutes = rate, job.minutes
        self.optimizers = recipe.optimizers(rate)
        replicas.set_up(Setup(draft, self.log), tables, self.learner)

    def train(self, seconds: float) -> None:
        """`seconds` includes those of the interrupted runs before this one."""
        progress = self.progress
        if not progress.curve:
            progress.add_point(*self._validate())
        began, done = time.monotonic() - progress.seconds, self._share_done(seconds)
        start, next_point = done, done + 1 / NUM_POINTS
        steps = zip(*[self._batches()] * self.replicas.num_ranks, strict=False)
        with tqdm(
            desc="Training", total=1, initial=done, bar_format=BY_THE_CLOCK
        ) as bar:
            try:
                for step, by_rank in enumerate(steps, 1):
                    warm = max(step / WARM_UP_STEPS, (done - start) / WARM_UP_SHARE)
                    self._step(by_rank, min(warm, (1 - done) / DECAY_SHARE, 1))
                    progress.seconds = time.monotonic() - began
                    done = self._share_done(seconds)
                    progress.is_finished = done == 1
                    since = progress.num_steps - progress.curve[-1]["num_steps"]
                    if done == 1 or (done >= next_point and since >= MIN_STEPS_A_POINT):
                        saving = self._checkpoint() / seconds
                        next_point = done + max(1 / NUM_POINTS, saving / SAVING_SHARE)
                    length = progress.curve[-1]["acceptance_length"]
                    bar.set_postfix_str(
                        f"acceptance length {length:.2f}", refresh=False
                    )
                    bar.update(done - bar.n)
                    if progress.is_finished:
                        return
            except KeyboardInterrupt:
                progress.is_finished = False
                progress.save(self.workspace.latest_weights, self.learner.export())
                raise

    def _share_done(self, seconds: float) -> float:
        epochs = self.progress.num_anchors / self.log.num_anchors
        return min(max(self.progress.seconds / seconds, epochs / MAX_EPOCHS), 1)

    def _batches(self) -> Iterator[list[Example]]:
        while True:
            replies = self.log.shuffled(self.rng)
            for some in batches.rounds(replies, self.sizes.round_tokens):
                groups = self._group(self.source.examples(some))
                yield from self.rng.sample(groups, len(groups))

    def _group(self, examples: Sequence[Example]) -> list[list[Example]]:
        sizes = self.sizes
        max_tokens = min(self.learner.max_batch_tokens, 16 * sizes.step_anchors)
        if self.learner.joins_texts:
            return batches.joined_batches(examples, sizes.step_anchors, max_tokens)
        return batches.batches(
            examples, sizes.text_anchors, sizes.step_anchors, max_tokens
        )

    def _step(self, by_rank: Sequence[Batch], rate_share: float) -> None:
        self.replicas.start_step(self.learner, by_rank[1:])
        outcome = run_batch(self.learner, by_rank[0])
        outcome.loss.backward()
        num_anchors = outcome.num_anchors + self.replicas.finish_step(self.learner)
        norm = torch.nn.utils.clip_grad_norm_(self.learner.weights.values(), 1.0)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group.setdefault("peak_lr", group["lr"]) * rate_share
            optimizer.step()
            optimizer.zero_grad()
        # Reading the norm waits for the GPU, so the update is launched first.
        if not math.isfinite(norm):
            raise ValueError(
                f"The gradient of step {self.progress.num_steps + 1} is not finite. "
                f"Try a --learning-rate below {self.progress.learning_rate:.1e}."
            )
        self.progress.num_steps += 1
        self.progress.num_anchors += num_anchors

    @torch.no_grad()
    def _validate(self) -> tuple[float, float]:
        """Give the loss and the acceptance length on the validation replies."""
        outcomes = [run_batch(self.learner, b) for b in self._group(self.validation)]
        total = sum(each.num_anchors for each in outcomes)
        loss = sum(float(each.loss) * each.num_anchors for each in outcomes)
        accepted = sum(float(each.num_accepted) for each in outcomes)
        return loss / total, 1 + accepted / total

    def _checkpoint(self) -> float:
        """Add a point to the curve, and give the seconds that saving took."""
        progress = self.progress
        loss, length = self._validate()
        began, weights = time.monotonic(), self.learner.export()
        progress.add_point(loss, length)
        if progress.merit > Progress.load(self.workspace.best_weights).merit:
            progress.save(self.workspace.best_weights, weights)
        progress.save(self.workspace.latest_weights, weights)
        return time.monotonic() - began
