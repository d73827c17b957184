"""The doctor's reference is right, and each edit that it prints does what it tried."""

import shutil

import pytest
import torch

from tests.support import relative_error, tiny
from tests.support.drafts import WINDOWED
from tests.support.oracle import Oracle
from tests.support.speculators_drafts import SpeculatorsOracle
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.burst import engines
from vllm.entrypoints.burst.doctor import BUILT_IN
from vllm.entrypoints.burst.doctor.examination import second_opinion, speculation
from vllm.entrypoints.burst.doctor.recording import Recorder, Text
from vllm.entrypoints.burst.doctor.second_opinion import wiring_of

WIDE = WINDOWED | {"sliding_window": 128}
LAST_LAYER = dict(mask_token_id=tiny.MASK, target_layer_ids=[1, tiny.DEPTH - 1])
YARN = dict(
    rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=128
)


def z_lab(save, **changes):
    return lambda target, folder: Oracle(target, save(folder, **changes))


def speculators(method, **options):
    return lambda target, folder: SpeculatorsOracle(target, folder, method, **options)


DRAFTS = {
    "windows, last layer": z_lab(tiny.save_draft, dflash_config=LAST_LAYER, **WINDOWED),
    "YaRN": z_lab(tiny.save_draft, rope_parameters=YARN),
    "Gemma": z_lab(tiny.save_draft),
    "Gemma, speculators": speculators("dflash"),
    "DFlash2": z_lab(tiny.save_dflash2),
    "reduced vocabulary": speculators("dflash", layers=WIDE, draft_vocab_size=128),
    "DSpark, gated": speculators("dspark", markov_head_type="gated", layers=WIDE),
    "DSpark, rnn": speculators("dspark", markov_head_type="rnn", draft_vocab_size=128),
}


def configure(target, folder, depth):
    arguments = EngineArgs(
        target, dtype="float32", skip_tokenizer_init=True, spec_tokens=depth
    )
    spec = speculation(arguments, str(folder))
    return engines.with_speculation(arguments, spec).create_engine_config()


def opinion_on(target, folder, depth):
    [text] = tiny.prompts(40)
    texts = {BUILT_IN: [Text(text[:20], text[20:])]}
    return text, second_opinion(configure(target, folder, depth), texts, "cpu")


@pytest.mark.parametrize("name", DRAFTS)
def test_it_drafts_as_the_trainers_do(target, tmp_path, name):
    if "Gemma" in name:
        target = tiny.save_gemma(tmp_path / "target")
    oracle, depth = DRAFTS[name](target, tmp_path), 7 + ("DSpark" in name)
    text, opinion = opinion_on(target, tmp_path, depth)
    replay, wiring, [recording] = (
        opinion.replay,
        opinion.wiring,
        opinion.recordings[BUILT_IN],
    )
    drafter, anchors = replay._drafter(wiring), range(20, 32, 4)
    [(hidden, right)] = replay._blocks(drafter, wiring, recording, anchors)
    chosen = replay._choose(drafter, hidden, right[:, 0]).tolist()
    for anchor, own, drafts in zip(anchors, hidden, chosen, strict=True):
        assert oracle.draft_scores(text, anchor, drafts).argmax(1).tolist() == drafts
        if wiring.draft.bigram is None:
            expected = oracle.draft_scores(text, anchor, drafts)[:, drafter.head_tokens]
            assert relative_error(drafter.logits(own), expected) < 1e-4


def test_a_quantized_head_is_not_read_as_plain_numbers(target, draft):
    recorder = Recorder(configure(target, draft, 3).model_config, "cpu")
    head = recorder.target.lm_head.weight
    head.data = head.data.to(torch.float8_e4m3fn)
    with pytest.raises(ValueError, match="quantized embedding or head"):
        _ = recorder.lent


@pytest.mark.parametrize("name", ["windows, last layer", "YaRN", "DSpark, gated"])
def test_a_printed_edit_gives_the_wiring_that_was_tried(target, tmp_path, name):
    DRAFTS[name](target, folder := tmp_path / "draft")
    _, opinion = opinion_on(target, folder, 3)
    suspects = {each.name: each for each in opinion.suspects.of(opinion.wiring)}
    assert len(suspects) >= 7 and ("YaRN amplitude" in suspects) == (name == "YaRN")
    for index, suspect in enumerate(suspects.values()):
        edited = tiny.edit(
            shutil.copytree(folder, tmp_path / str(index)), suspect.edits
        )
        wiring = wiring_of(configure(target, edited, 3))
        assert wiring.draft == suspect.wiring.draft, suspect.name
        assert wiring.sample_from_anchor == suspect.wiring.sample_from_anchor
