"""Data-parallel training: a replica of the draft on each other GPU of the target's.

The trainer is the first rank, and alone has the optimizer. In a step it gives each
replica the weights and a batch, and takes back the gradients. Orders go through pipes,
so an idle replica keeps no kernel waiting on a GPU that the engine needs.
"""

import multiprocessing
import signal
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from vllm.entrypoints.burst.train.drafts import Draft
from vllm.entrypoints.burst.train.features import Example, Tables
from vllm.entrypoints.burst.train.learner import Learner, run_batch
from vllm.entrypoints.burst.train.reply_log import ReplyLog

Batch = Sequence[Example]


class Setup(NamedTuple):
    """With the target's tables, this is what a replica makes its learner from."""

    draft: Draft
    replies: ReplyLog


class Replicas:
    """The first rank's view of the others, of which there may be none."""

    def __init__(self, pipes: Sequence[Connection] = ()):
        self.pipes, self.num_ranks = dict(enumerate(pipes, 1)), len(pipes) + 1

    def set_up(self, setup: Setup, tables: Tables, learner: Learner) -> None:
        tensors = tables.embedding, tables.head, learner.feature_scale
        for rank, pipe in self.pipes.items():
            pipe.send((setup, tables.embedding_scale, _outline(tensors)))
            _send(tensors, rank)
        self.answers()

    def start_step(self, learner: Learner, batches: Sequence[Batch]) -> None:
        """Each replica takes one of `batches`, and works while the caller does."""
        if not self.pipes:
            return
        for pipe, batch in zip(self.pipes.values(), batches, strict=True):
            pipe.send(
                [(x.prompt_length, x.anchors, _outline(_tensors_of(x))) for x in batch]
            )
        _share_weights(learner)
        for rank, batch in enumerate(batches, 1):
            for example in batch:
                _send(_tensors_of(example), rank)

    def finish_step(self, learner: Learner) -> int:
        """Make the gradients the mean of all ranks', and count the others' anchors."""
        if not self.pipes:
            return 0
        # A replica that has failed is noticed here, and not by a collective's timeout.
        num_anchors = sum(self.answers())
        for gradient in _sum_gradients(learner):
            gradient /= self.num_ranks
        return num_anchors

    def answers(self) -> list[Any]:
        try:
            return [pipe.recv() for pipe in self.pipes.values()]
        except (EOFError, ConnectionError):
            raise ChildProcessError(
                "Training failed on another GPU, whose error is above. With "
                "--draft-gpus 1, the draft trains on the first alone."
            ) from None


@contextmanager
def replicas_on(devices: Sequence[torch.device]) -> Iterator[Replicas]:
    """This process takes the first of `devices`."""
    if len(devices) == 1:
        yield Replicas()
        return
    context, pipes = multiprocessing.get_context("spawn"), []
    with ExitStack() as stack:
        store = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/store"
        for rank in range(1, len(devices)):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(theirs, store, rank, devices), daemon=True
            )
            process.start()
            theirs.close()
            pipes.append(stack.enter_context(ours))
            stack.callback(process.join)
            stack.callback(process.kill)  # It has nothing to save.
        replicas = Replicas(pipes)
        replicas.answers()
        group = _join(store, 0, devices)
        stack.callback(dist.destroy_process_group)
        # An orderly end would wait for the replicas, which may be within a step.
        stack.callback(group.abort)
        yield replicas


def _serve(
    pipe: Connection, store: str, rank: int, devices: Sequence[torch.device]
) -> None:
    # Ctrl-C reaches this process too, but the trainer must first save its weights.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    device = devices[rank]
    pipe.send(None)
    _join(store, rank, devices)
    setup, embedding_scale, outline = pipe.recv()
    embedding, head, feature_scale = _receive(outline, device)
    tables = Tables(embedding, embedding_scale, head)
    learner = setup.draft.learner({}, tables, setup.replies)
    learner.feature_scale = feature_scale
    pipe.send(None)
    with suppress(EOFError):  # The trainer was killed.
        while True:
            texts, batch = pipe.recv(), []
            _share_weights(learner)
            for prompt_length, anchors, outline in texts:
                tokens, features, candidates, shares = _receive(outline, device)
                batch.append(
                    Example(
                        tokens, prompt_length, features, candidates, shares, anchors
                    )
                )
            outcome = run_batch(learner, batch)
            outcome.loss.backward()
            pipe.send(outcome.num_anchors)
            _sum_gradients(learner)
            for weight in learner.weights.values():
                weight.grad = None


def _join(store: str, rank: int, devices: Sequence[torch.device]) -> dist.ProcessGroup:
    if on_gpu := devices[rank].type == "cuda":
        torch.cuda.set_device(devices[rank])
    dist.init_process_group(
        "nccl" if on_gpu else "gloo", store, world_size=len(devices), rank=rank
    )
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def _share_weights(learner: Learner) -> None:
    for weight in learner.weights.values():
        dist.broadcast(weight.detach(), 0)


def _sum_gradients(learner: Learner) -> list[torch.Tensor]:
    """The first rank's gradients become the sums."""
    gradients = [x.grad for x in learner.weights.values() if x.grad is not None]
    for gradient in gradients:
        dist.reduce(gradient, 0)
    return gradients


def _tensors_of(example: Example) -> list[torch.Tensor]:
    return [example.tokens, example.features, example.candidates, example.probabilities]


def _outline(tensors: Sequence[torch.Tensor]) -> list[tuple[torch.Size, torch.dtype]]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


def _send(tensors: Sequence[torch.Tensor], rank: int) -> None:
    for tensor in tensors:
        dist.send(tensor.contiguous(), rank)


def _receive(
    outline: Sequence[tuple[torch.Size, torch.dtype]], device: torch.device
) -> list[torch.Tensor]:
    tensors = [torch.empty(size, dtype=dtype, device=device) for size, dtype in outline]
    for tensor in tensors:
        dist.recv(tensor, 0)
    return tensors
