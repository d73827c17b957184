"""The benchmarks' widened EAGLE-3 pair drafts what the small pair does."""

import json

import pytest
import torch
from safetensors.torch import save_file
from speculators import Eagle3SpeculatorConfig
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import widened, widened_eagle
from tests.drafters.test_widened import WIDE
from tests.support import relative_error, tiny
from tests.support.engines import (
    EXACT,
    OUR_EAGLE3,
    engine,
    generate,
    greedy,
    replies,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.burst.train.eagle_learner import FROZEN, build_model
from vllm.entrypoints.burst.train.new_configs import eagle3_config

HEAD_SIZE = 400


def save_draft(target, folder):
    """It is random, and has the format and the borrowed head of the shipped one."""
    config = eagle3_config(EngineArgs(target).create_model_config())
    outline = build_model(Eagle3SpeculatorConfig(**config)).state_dict()
    tensors = {
        name: torch.randn(x.shape) * x.shape[-1] ** -0.5 + (x.dim() == 1)
        for name, x in outline.items()
        if name not in FROZEN
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def serve(target, draft):
    """Give the reply, and the logits of each draft on the way."""
    spec = dict(method="eagle3", model=str(draft), num_speculative_tokens=3)
    spec["speculator_options"], logits = EXACT, []
    options = dict(skip_tokenizer_init=True, enforce_eager=True)
    with engine(str(target), spec, OUR_EAGLE3, **options) as llm:
        runner = llm.llm_engine.model_executor.driver_worker.worker.model_runner
        model = runner.speculator.model

        def compute_logits(hidden, real=model.compute_logits):
            """The small draft is held to the wide one's tokens too."""
            logits.append((scores := real(hidden)).clone())
            scores[:, HEAD_SIZE:] = -torch.inf
            return scores

        model.compute_logits = compute_logits
        return replies(generate(llm, tiny.prompts(30), greedy(5))), torch.cat(logits)


@pytest.mark.slow
@pytest.mark.cpu_only  # FlashAttention has no fp32.
def test_an_engine_drafts_the_same_with_both_pairs(tmp_path):
    torch.manual_seed(0)
    small = LlamaForCausalLM(LlamaConfig(**tiny.SHAPE, num_hidden_layers=tiny.DEPTH))
    source = tiny.save(small, tmp_path / "small")
    draft = save_draft(source, tmp_path / "small draft")
    target, wide_draft = tmp_path / "target", tmp_path / "draft"
    shape = WIDE | {"intermediate_size": 320}
    widened.widen_target(source, target, 7, "cpu", shape, tiny.DEPTH + 2)
    widened_eagle.widen_draft(draft, source, wide_draft, "cpu", shape, HEAD_SIZE)

    (text, expected), (wide_text, ours) = (
        serve(source, draft),
        serve(target, wide_draft),
    )
    assert wide_text == text and len(ours) >= 12
    assert relative_error(ours[:, :HEAD_SIZE], expected[:, :HEAD_SIZE]) < 1e-4
    assert ours[:, HEAD_SIZE:].isneginf().all() and expected.isfinite().all()
