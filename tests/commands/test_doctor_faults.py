"""Faults planted in the shipped drafts, and the edit that the doctor finds."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

from tests.support import SMOLLM2, tiny
from tests.support.tiny import edit
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.burst import doctor, engines
from vllm.entrypoints.burst.doctor import BUILT_IN, search
from vllm.entrypoints.burst.doctor.diagnosis import FIXED, REFERENCE, is_useful
from vllm.entrypoints.burst.doctor.examination import speculation
from vllm.entrypoints.burst.doctor.recording import Recorder, Text
from vllm.entrypoints.burst.doctor.second_opinion import SecondOpinion
from vllm.entrypoints.burst.prompt_file import read_requests
from vllm.model_executor.drafters.reference import ReferenceDrafter
from vllm.model_executor.drafters.shipped import SHIPPED_DRAFTS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("downloaded_smollm2")]
TAPS, DEPTH = [1, 8, 15, 22, 28], 30
TAPS_KEY = "dflash_config.target_layer_ids"


def configure(draft):
    arguments = EngineArgs(SMOLLM2, dtype="float32")
    spec = speculation(arguments, str(draft))
    return engines.with_speculation(arguments, spec).create_engine_config()


@pytest.fixture(scope="module")
def recorded():
    """The target's replies to a few built-in prompts, and what it lends."""
    recorder = Recorder(configure(SHIPPED_DRAFTS["dflash"]).model_config, "cpu")
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left")
    prompts = read_requests(Path(doctor.__file__).with_name("prompts.txt"))[:3]
    batch = tokenizer.apply_chat_template(
        [prompt.messages for prompt in prompts],
        add_generation_prompt=True,
        padding=True,
        return_tensors="pt",
    )
    replies = recorder.target.generate(**batch, max_new_tokens=48, do_sample=False)
    texts = [
        Text(prompt[real.bool()].tolist(), whole[len(prompt) :].tolist())
        for prompt, real, whole in zip(
            batch["input_ids"], batch["attention_mask"], replies, strict=True
        )
    ]
    return recorder.record(texts, range(DEPTH + 1)), recorder.lent


@pytest.fixture(autouse=True)
def small_head(recorded, monkeypatch):
    """Scores only the commonest tokens and the texts' own, which halves the time."""
    recordings, lent = recorded
    rows = torch.cat([torch.arange(4096), *(r.tokens for r in recordings)]).unique()
    table = lent.tensors["lm_head.weight"]
    head = table[rows]

    def logits(_, hidden):
        scores = hidden.new_full((*hidden.shape[:-1], len(table)), -torch.inf)
        return scores.index_copy_(-1, rows, hidden @ head.T)

    monkeypatch.setattr(ReferenceDrafter, "logits", logits)


@pytest.fixture
def plant(tmp_path):
    def plant(name, edits):
        return edit(shutil.copytree(SHIPPED_DRAFTS[name], tmp_path / name), edits)

    return plant


@pytest.fixture
def one_fault(monkeypatch):
    """Spares the search for a second, and most of the mask tokens."""
    monkeypatch.setattr(f"{SecondOpinion.__module__}.MAX_MASK_TOKENS", 2)
    monkeypatch.setattr(search, "MOST_FAULTS", 1)


def opinion(folder, recorded):
    recordings, lent = recorded
    return SecondOpinion(configure(folder), {BUILT_IN: recordings}, lent)


def restored(second_opinion):
    faults, measured = second_opinion.give()
    lengths = {who: each.tokens_a_step for who, each in measured[BUILT_IN].items()}
    assert lengths[FIXED] > max(3.5, lengths[REFERENCE])
    return {fault.name: fault.edits or fault.action for fault in faults}


@pytest.mark.parametrize(
    ("name", "fault", "key", "wrong", "right"),
    [
        ("dflash", "RoPE layout", "is_neox_style", False, True),
        ("dflash2", "RoPE base", "rope_parameters.rope_theta", 1000, 100_000),
        ("dspark", "partial rotary", "rope_parameters.partial_rotary_factor", 0.5, 1),
        ("dflash", "tapped layers", TAPS_KEY, [n + 1 for n in TAPS], TAPS),
        ("dflash", "tapped layers", TAPS_KEY, [n - 1 for n in TAPS], TAPS),
        ("dspark", "anchor layout", "sample_from_anchor", True, False),
    ],
)
def test_a_wrong_key(plant, recorded, one_fault, name, fault, key, wrong, right):
    folder = plant(name, {key: wrong})
    assert restored(opinion(folder, recorded)) == {fault: {key: right}}


def test_a_draft_trained_on_the_unscaled_table(plant, recorded, one_fault):
    recordings, lent = recorded
    like_gemma = recordings, replace(lent, embedding_scale=24.0)
    assert restored(opinion(plant("dflash", {}), like_gemma)) == {
        "embedding scale": {"input_embedding_scale": 1}
    }


def test_a_draft_trained_without_yarns_amplitude(plant, recorded, one_fault):
    """This draft tolerates YaRN's usual amplitude of 1.4, so it gets a larger one."""
    yarn = dict(rope_type="yarn", factor=64.0, original_max_position_embeddings=8192)
    yarn |= dict(rope_theta=100_000, attention_factor=3.0)
    folder = plant("dflash", {"rope_parameters": yarn})
    assert restored(opinion(folder, recorded)) == {
        "YaRN amplitude": {"rope_parameters.attention_factor": 1}
    }


def test_two_faults_at_once_and_no_third(plant, recorded):
    folder = plant("dflash", {"is_neox_style": False, "sample_from_anchor": True})
    assert restored(opinion(folder, recorded)) == {
        "RoPE layout": {"is_neox_style": True},
        "anchor layout": {"sample_from_anchor": False},
    }


def test_a_mask_embedding_left_by_another_draft(plant, recorded, one_fault):
    folder = plant("dflash", {})
    torch.manual_seed(0)
    torch.save(30 * torch.randn(576), folder / "mask_embedding.pt")
    assert restored(opinion(folder, recorded)) == {
        "mask embedding": "Move mask_embedding.pt out of the draft's folder."
    }


def test_a_last_feature_that_was_not_normed_in_training(plant, recorded, one_fault):
    """The shipped draft taps the last layer of a target that is one layer shorter."""
    recordings, lent = recorded
    depth = TAPS[-1] + 1
    torch.manual_seed(0)
    # Losing that feature costs this draft little, so the norm also makes it loud.
    weight = 100 * torch.randn(576)
    shorter = [
        replace(r, depth=depth, normed=F.rms_norm(r.streams[depth], [576], weight))
        for r in recordings
    ]
    second_opinion = opinion(plant("dflash", {}), (shorter, lent))
    second_opinion.suspects = replace(second_opinion.suspects, target_depth=depth)
    assert restored(second_opinion) == {
        "last feature's norm": {"last_feature_normed": False}
    }


def test_a_change_that_costs_nothing_is_not_blamed(plant, recorded):
    """This draft hardly looks ahead in its block."""
    faults, measured = opinion(plant("dflash", {"is_causal": True}), recorded).give()
    assert faults == [] and measured[BUILT_IN][REFERENCE].tokens_a_step > 3.5


def test_no_edit_helps_a_draft_for_another_target(plant, recorded, one_fault):
    """Another target of this size has other things in each channel."""
    folder = plant("dflash", {})
    tiny.rewrite(folder, lambda t: t | {"fc.weight": t["fc.weight"].roll(1, 1)})
    faults, measured = opinion(folder, recorded).give()
    assert faults == [] and not is_useful(measured[BUILT_IN][REFERENCE])
