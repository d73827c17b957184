"""Data-parallel training, on two GPUs or on two gloo ranks."""

import multiprocessing

import pytest
import torch
import torch.distributed as dist

from tests.commands.test_train_learners import (  # noqa: F401
    batch_of,
    model,
    opened,
    target,
)
from tests.support import DEVICE, relative_error
from vllm.entrypoints.burst.train.features import Tables
from vllm.entrypoints.burst.train.learner import run_batch
from vllm.entrypoints.burst.train.replicas import Setup, replicas_on
from vllm.entrypoints.burst.train.reply_log import ReplyLog

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        torch.cuda.device_count() == 1, reason="needs two GPUs, or none"
    ),
]


def test_a_step_has_the_gradient_of_one_rank(target, model, tmp_path):  # noqa: F811
    draft, log = opened(target, method="eagle3"), ReplyLog(tmp_path / "replies")
    tables = Tables(model.model.embed_tokens.weight, 1.0, model.lm_head.weight)
    learner, texts = draft.learner({}, tables, log), batch_of(model, draft)
    learner.even_out_features(texts, is_new=True)
    weights, ours, theirs = [*learner.weights.values()], texts[:1], texts[1:]

    def loss(batch):
        return run_batch(learner, batch).loss

    on_gpu = DEVICE.type == "cuda"
    devices = [torch.device("cuda", n) if on_gpu else DEVICE for n in range(2)]
    with replicas_on(devices) as replicas:
        replicas.set_up(Setup(draft, log), tables, learner)
        for _ in range(2):  # The second step has new weights.
            wanted = torch.autograd.grad((loss(ours) + loss(theirs)) / 2, weights)
            replicas.start_step(learner, [theirs])
            loss(ours).backward()
            assert replicas.finish_step(learner) == 2 + 22
            for weight, gradient in zip(weights, wanted, strict=True):
                assert relative_error(weight.grad, gradient) < (
                    5e-2 if on_gpu else 1e-5
                )
                weight.data -= 0.02 * gradient.sign()
                weight.grad = None

        theirs[0].tokens.resize_(5)  # The replica fails on it.
        replicas.start_step(learner, [theirs])
        with pytest.raises(ChildProcessError, match="failed on another GPU"):
            replicas.finish_step(learner)
    assert not dist.is_initialized() and not multiprocessing.active_children()
