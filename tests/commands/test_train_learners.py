"""The drafts in training, on features from transformers and with no engine."""

import json
import math
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support import DEVICE, relative_error, tiny, training
from tests.support.drafts import WINDOWED
from tests.support.eagle import Eagle3
from tests.support.oracle import Oracle
from tests.support.speculators_drafts import SpeculatorsOracle
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.burst.train import batches, block_learner, features
from vllm.entrypoints.burst.train.drafts import open_draft
from vllm.entrypoints.burst.train.features import Example, Tables
from vllm.entrypoints.burst.train.job import Job
from vllm.entrypoints.burst.train.optimizers import Recipe
from vllm.entrypoints.burst.train.reply_log import Reply, ReplyLog

SINKS = {"dflash_config.attention_sink_bias": True}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return training.add_tokenizer(tiny.save_target(tmp_path_factory.mktemp("target")))


@pytest.fixture(scope="module")
def model(target):
    model = AutoModelForCausalLM.from_pretrained(target, use_kernels=False)
    return model.requires_grad_(False).to(DEVICE)


def opened(target, draft=None, method=None):
    job = Job(Path("unused"), 1, 8, draft=draft and str(draft), method=method)
    return open_draft(job, EngineArgs(target, dtype="float32"))


def learner_of(draft, model, log=None, trained=None):
    tables = Tables(model.model.embed_tokens.weight, 1.0, model.lm_head.weight)
    return draft.learner(trained or {}, tables, log)


def example(model, draft, text, prompt_length):
    tokens = torch.tensor(text, device=DEVICE)
    states = model(tokens[None, :-1], output_hidden_states=True).hidden_states
    tapped = torch.cat([states[n][0] for n in draft.taps.layers], 1)
    reply = tokens[prompt_length:, None]
    shares, anchors = torch.ones_like(reply).float(), range(len(reply) - 1)
    return Example(tokens, prompt_length, tapped, reply, shares, anchors)


def batch_of(model, draft):
    texts = zip(tiny.prompts(40, 13, 27), (20, 10, 4), strict=True)
    return [example(model, draft, *each) for each in texts]


def z_lab(save, **changes):
    return lambda target, folder: Oracle(target, save(folder, **changes))


def speculators(method, **options):
    return lambda target, folder: SpeculatorsOracle(target, folder, method, **options)


ORACLES = {
    "windows": z_lab(tiny.save_draft, **WINDOWED),
    "DFlash2": z_lab(tiny.save_dflash2),
    "DSpark, rnn": speculators("dspark", markov_head_type="rnn", draft_vocab_size=128),
}


@pytest.mark.parametrize("name", ORACLES)
def test_it_accepts_what_the_authors_model_drafts(target, model, tmp_path, name):
    """Each reply is its draft's own chain, up to one wrong token."""
    oracle = ORACLES[name](target, tmp_path)
    draft = opened(target, tmp_path)
    learner, batch = learner_of(draft, model), []
    for text, num_right in zip(tiny.prompts(33, 8), (3, 5), strict=True):
        drafts = [0] * draft.depth
        for index in range(num_right + 1):
            scores = oracle.draft_scores(text, len(text) - 1, drafts)
            drafts[index] = int(scores[index].topk(2).indices[int(index == num_right)])
        batch.append(example(model, draft, text + drafts, len(text) - 1))
    learner.even_out_features(batch, is_new=False)
    outcome = learner.run([replace(each, anchors=range(1)) for each in batch])
    assert (outcome.num_anchors, outcome.num_accepted) == (2, 3 + 5)
    outcome.loss.backward()
    assert all(weight.grad.any() for weight in learner.weights.values())


def test_a_draft_weighs_as_much_as_the_accepted_tokens_that_depend_on_it():
    hits = torch.tensor([[1, 1, 1], [1, 0, 1], [0, 0, 1]]).bool()
    inside = torch.tensor([[1, 1, 1], [1, 1, 1], [1, 1, 0]]).bool()
    wanted = torch.tensor([[3, 2, 1], [1.6, 0.6, 0.3], [0.39, 0.09, 0]])
    assert torch.allclose(block_learner.position_weights(hits, inside), wanted)


def test_padding_changes_no_texts_loss(target, model, tmp_path, monkeypatch):
    """This draft has attention sinks, which take another path through the mask."""
    sinks = {
        f"layers.{n}.self_attn.attention_sink_bias": torch.randn(4) for n in (0, 1)
    }
    tiny.rewrite(tiny.edit(tiny.save_draft(tmp_path), SINKS), lambda t: t | sinks)
    draft = opened(target, tmp_path)
    learner, batch = learner_of(draft, model), batch_of(model, draft)
    monkeypatch.setattr(block_learner, "MISS_WEIGHT", 1)
    depths = [torch.arange(len(each.candidates)).clamp(max=7) for each in batch]
    weights = [(each * (each + 1) / 2).sum() for each in depths]
    apart = sum(learner.run([e]).loss * w for e, w in zip(batch, weights, strict=True))
    together = learner.run(batch)
    assert together.num_anchors == 19 + 2 + 22
    assert relative_error(together.loss.data, apart.data / sum(weights)) < 1e-3
    together.loss.backward()
    assert all(learner.weights[name].grad.all() for name in sinks)


def test_a_split_reply_has_the_drafts_of_the_whole(target, model, draft, monkeypatch):
    opened_draft = opened(target, draft)
    learner, texts = learner_of(opened_draft, model), batch_of(model, opened_draft)
    monkeypatch.setattr(block_learner, "_weighted_mean", lambda x, w: (x * w).sum())
    parts = [*map(learner.run, batches.batches(texts, 5, 20, 1000))]
    whole = learner.run(texts)
    assert len(parts) == 5
    assert sum(each.num_anchors for each in parts) == whole.num_anchors
    assert relative_error(sum(each.loss.data for each in parts), whole.loss.data) < 1e-3


def test_groups_of_blocks_change_no_gradient(target, model, draft, monkeypatch):
    """The longest reply's 22 anchors do not divide evenly among the 8 groups."""
    opened_draft, results, sizes = opened(target, draft), [], []
    batch = batch_of(model, opened_draft)
    real = block_learner.ReferenceDrafter.run_blocks

    def run_blocks(drafter, contexts, tokens, anchors, width):
        sizes.append(tuple(anchors.shape))
        return real(drafter, contexts, tokens, anchors, width)

    monkeypatch.setattr(block_learner.ReferenceDrafter, "run_blocks", run_blocks)
    for least_rows in (1000, 1):
        monkeypatch.setattr(block_learner, "MIN_GROUP_ROWS", least_rows)
        learner = learner_of(opened_draft, model)
        learner.run(batch).loss.backward()
        results.append(torch.cat([x.grad.flatten() for x in learner.weights.values()]))
    assert sizes == [(3, 22), (3 * 8, 3)]
    assert relative_error(*results) < 1e-3


def test_tuning_on_plenty_of_replies_takes_muon_at_a_higher_rate(target, model, draft):
    headed = opened(target, draft, "dspark")
    learner, enough = learner_of(headed, model), headed.num_parameters // 20 + 1
    few, plenty = (Recipe(headed, learner, count) for count in (enough - 2, enough))
    assert plenty.default_rate() == pytest.approx(3 * few.default_rate())
    for recipe, kind in (few, torch.optim.AdamW), (plenty, torch.optim.Muon):
        settings = [
            (id(weight), (type(optimizer), group["lr"]))
            for optimizer in recipe.optimizers(1e-5)
            for group in optimizer.param_groups
            for weight in group["params"]
        ]
        assert len(settings) == len(learner.weights)
        of = {name: dict(settings)[id(x)] for name, x in learner.weights.items()}
        assert of["layers.0.mlp.up_proj.weight"] == (kind, 1e-5)
        assert of["norm.weight"] == (torch.optim.AdamW, 1e-5)
        assert of["markov_head.markov_w2.weight"] == (torch.optim.AdamW, 1e-3)


@pytest.mark.parametrize("method", ["dflash2", "dspark"])
def test_a_new_head_starts_idle_and_learns(target, model, draft, tmp_path, method):
    plain, headed = opened(target, draft), opened(target, draft, method)
    batch, learner = batch_of(model, plain), learner_of(headed, model)
    drafters = learner_of(plain, model).drafter, learner.drafter
    text, anchors = batch[0], torch.arange(20, 30, device=DEVICE)
    before, after = (
        each.run_blocks(each.read(text.features), text.tokens, anchors, 8).data
        for each in drafters
    )
    assert relative_error(after, before) < 1e-5
    assert not learner.drafter.bigram_head(after).following.any()

    head = [x for name, x in learner.weights.items() if name not in drafters[0].tensors]
    optimizer, first = torch.optim.Adam(head, 3e-2), learner.run(batch)
    for _ in range(8):
        optimizer.zero_grad()
        learner.run(batch).loss.backward()
        optimizer.step()
    assert learner.run(batch).num_accepted > first.num_accepted + 10
    headed.write(tmp_path / "out", learner.export())
    assert opened(target, tmp_path / "out").wiring.draft == headed.wiring.draft


def test_evening_the_features_leaves_the_checkpoint_as_it_was(target, model, tmp_path):
    """The tensors also keep their names, even those that only one trainer uses."""

    def rename(tensors):
        tensors["encoder.fc.weight"] = tensors.pop("fc.weight")
        return tensors | {"t2d": torch.ones(3)}

    tiny.rewrite(tiny.save_draft(tmp_path / "in"), rename)
    draft = opened(target, tmp_path / "in")
    learner = learner_of(draft, model)
    learner.even_out_features(batch_of(model, draft), is_new=False)
    draft.write(tmp_path / "out", learner.export())
    saved, written = (
        load_file(tmp_path / n / "model.safetensors") for n in ("in", "out")
    )
    assert written.keys() == saved.keys()
    assert all(relative_error(written[name], saved[name]) < 4e-3 for name in saved)


@pytest.mark.cpu_only
def test_eagle3_learns_from_the_drafts_of_an_engine(predictable_pair, tmp_path):
    """The oracle is the one that the engine's tests compare their drafts with."""
    oracle = Eagle3(predictable_pair[0], tmp_path)
    model, draft = oracle.oracle.target, opened(predictable_pair[0], tmp_path)
    model.requires_grad_(False)
    batch, losses, weights, num_accepted = [], [], [], 0
    for prompt, num_right in zip(tiny.prompts(9, 2, 14), (2, 1, 4), strict=True):
        text = [*prompt]
        for _ in range(num_right):
            drafts = [*text[len(prompt) :], 0]
            text.append(
                int(oracle.draft_scores(text, len(prompt) - 1, drafts)[-1].argmax())
            )
        text.append(5)
        batch.append(example(model, draft, text, len(prompt) - 1))
        for anchor in range(len(prompt) - 1, len(text) - 1):
            labels = text[anchor + 1 :][: draft.depth]
            scores = oracle.draft_scores(text, anchor, labels)
            losses += (-scores.log_softmax(1)[range(len(labels)), labels]).tolist()
            weights += [math.exp(-k / 4) for k in range(len(labels))]
            hits = scores.argmax(1) == torch.tensor(labels)
            num_accepted += int(hits.cumprod(0).sum())
    outcome = learner_of(draft, model).run(batch)
    assert (
        outcome.num_anchors == 3 + 2 + 5 and outcome.num_accepted == num_accepted >= 6
    )
    assert outcome.loss.item() == pytest.approx(fmean(losses, weights), rel=1e-4)


def test_eagle3_opens_in_its_authors_format(target, model, tmp_path):
    new, log = opened(target, method="eagle3"), ReplyLog(tmp_path / "replies")
    new.config["norm_before_residual"] = new.model_config.norm_before_residual = False
    learner, folder = learner_of(new, model, log), tmp_path / "draft"
    tensors = {
        n.replace("layers.0", "midlayer"): x for n, x in learner.export().items()
    }
    folder.mkdir()
    torch.save(tensors, folder / "pytorch_model.bin")
    config = new.config["transformer_layer_config"] | {
        "architectures": ["LlamaForCausalLM"],
        "draft_vocab_size": tiny.VOCAB,
    }
    (folder / "config.json").write_text(json.dumps(config))
    assert "d2t" not in tensors  # vLLM would refuse it, since the head is whole.
    again, batch = opened(target, folder), batch_of(model, new)
    losses = [each.run(batch).loss.data for each in (learner_of(again, model), learner)]
    assert again.taps == new.taps and relative_error(*losses) < 1e-2

    torch.save(tensors | {"fc.weight": torch.ones(2)}, folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"'fc\.weight' does not match"):
        opened(target, folder)


def test_a_new_draft_is_sized_by_its_target(target):
    draft = opened(target).wiring.draft
    assert draft.mask_token_id == tiny.VOCAB - 1  # The chat template has no <spare>.
    assert draft.tapped_layers == (2, 3) and len(draft.layers) == tiny.DEPTH
    assert (draft.hidden_size, draft.num_heads, draft.num_kv_heads) == (64, 4, 2)


def test_each_reply_teaches_its_own_sampling():
    logits = torch.tensor([0.5, 0.3, 0.15, 0.05]).log().repeat(4, 1)
    replies = [
        Reply([], [77]),
        Reply([], [1], temperature=0.5),
        Reply([], [1], temperature=1, top_k=3),
        Reply([], [1], temperature=1, top_p=0.6),
    ]
    candidates = torch.arange(4).repeat(4, 1)
    tokens, shares = features._distributions(replies, candidates, logits)
    wanted = torch.tensor([[1, 0, 0, 0], [100, 36, 9, 1], [10, 6, 3, 0], [5, 3, 0, 0]])
    assert torch.allclose(shares, wanted / wanted.sum(1, keepdim=True))
    assert tokens[:, 0].tolist() == [77, 0, 0, 0]


def blank_text(prompt, reply):
    return Example(torch.ones(prompt + reply), prompt, *[None] * 3, range(reply - 1))


def test_long_texts_share_at_most_one_batch_with_short_ones():
    texts = [blank_text(900 if n % 4 == 0 else 20, 30 + n) for n in range(16)]
    groups = batches.batches(texts, 64, 4 * 44, 10_000)
    kinds = [{each.prompt_length for each in group} for group in groups]
    assert len(kinds) == 4 and kinds.count({20, 900}) <= 1


def test_batches_keep_their_limits_and_every_anchor():
    def anchors_of(texts):
        return Counter((id(each.tokens), n) for each in texts for n in each.anchors)

    texts = [blank_text(3 + 7 * n % 50, 2 + n) for n in range(40)]
    texts.append(blank_text(600, 9))
    groups = batches.batches(texts, 16, 64, 200)
    assert anchors_of(each for group in groups for each in group) == anchors_of(texts)
    for group in groups:
        most = max(each.num_anchors for each in group)
        assert most <= 16 and len(group) * most <= 64
        assert len({id(each.tokens) for each in group}) == len(group)
    for group in (group for group in groups if len(group) > 1):
        assert len(group) * max(len(each.tokens) for each in group) <= 200
    assert len(groups) < sum(map(len, groups)) / 2

    joined = batches.joined_batches(texts, 64, 200)
    assert anchors_of(each for group in joined for each in group) == anchors_of(texts)
    for group in (group for group in joined if len(group) > 1):
        assert sum(len(each.tokens) for each in group) <= 200
        assert sum(each.num_anchors for each in group) <= 64
    assert len(joined) <= len(texts) / 2
