"""New weights reach an 8-bit draft and its shortlist head in each of vLLM's ways."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.support import families, tiny
from tests.support.drafts import SYNTHETIC, regret
from tests.support.engines import (
    ON_GPU,
    OUR_DSPARK,
    OURS,
    cheap,
    dflash,
    dspark,
    engine,
    generate,
    greedy,
    mtp,
    our_mtp,
)
from tests.support.oracle import Oracle
from tests.support.quantized import fp8_tensor
from tests.support.speculators_drafts import SpeculatorsOracle
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload.direct import reloads_directly
from vllm.model_executor.model_loader.reload.inplace import reload_weights

VOCAB = 2112  # The fewest tokens that get a shortlist head, and some more.
HEAD, EMBEDDING = "lm_head.weight", "embed_tokens.weight"
CLOSE = 0.3  # Rounding costs a regret of up to 0.05, and stale weights one above 1.


class Trainer:
    """Updates the weights of an engine in this process, and checks its drafts."""

    def __init__(self, llm, mode, weights, has_shortlist=True):
        self.llm, [self.worker] = llm, llm.collective_rpc(lambda worker: worker)
        self.draft = self.worker.get_draft_model()
        assert reloads_directly(self.draft) == (mode == "direct")
        [(found, head)] = llm.collective_rpc("draft_formats")
        assert (found, head == "shortlist") == (weights, has_shortlist)
        self.captured = self.addresses()

    def addresses(self):
        tensors = dict(self.draft.named_parameters())
        for path, module in self.draft.named_modules():
            held = vars(module) | getattr(module, "stacks", {})
            for sketch in getattr(module, "sketches", {}).values():
                held |= sketch._asdict()
            tensors |= {(path, k): x for k, x in held.items() if torch.is_tensor(x)}
        # vLLM replaces its host copies of the cache's scales, which no graph reads.
        return {k: x.data_ptr() for k, x in tensors.items() if "_cpu" not in str(k)}

    def send(self, tensors):
        """One tensor at a time, as a weight transfer over NCCL does."""
        self.llm.start_draft_weight_update()
        for pair in tensors.items():
            self.llm.update_weights({"update_info": {"weights": [pair]}})
        self.llm.finish_weight_update()

    def sleep(self):
        """Sleep at level 2 needs a GPU, so this spoils the memory that it gives up."""
        model = self.worker.get_model()
        discarded = self.worker._discardable_parameters(model)
        for parameter in (*model.parameters(), *self.draft.parameters()):
            if parameter.untyped_storage().data_ptr() in discarded:
                parameter.untyped_storage().fill_(255)

    def regret(self, oracle):
        assert self.addresses() == self.captured
        llm, prompts = self.llm, tiny.prompts(20, 7)
        llm.reset_prefix_cache()
        return regret(llm, oracle, lambda: generate(llm, prompts, greedy(5)))


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return tiny.save_target(tmp_path_factory.mktemp("target"), vocab_size=VOCAB)


def save_draft(target, folder, shift, own_head):
    """Returns its oracle and its tensors. Each `shift` gives other weights."""
    tiny.save_draft(folder, vocab_size=VOCAB, attention_bias=True)
    tiny.rewrite(folder, lambda t: {name: x.roll(shift, 0) for name, x in t.items()})
    oracle = Oracle(target, folder)
    mask = oracle.target.get_input_embeddings().weight.data[tiny.MASK].mul_(-8)
    torch.save(mask.clone(), folder / "mask_embedding.pt")
    if own_head:
        head = oracle.target.lm_head.weight
        head.data = head.data.roll(shift + 1, 0)
        tiny.rewrite(folder, lambda tensors: tensors | {HEAD: head.data})
    return oracle, load_file(folder / "model.safetensors")


def start(target, spec, weights, expect=OURS, **options):
    spec = spec | SYNTHETIC | {"speculator_options": cheap(weights)}
    options["weight_transfer_config"] = {"backend": "inproc"}
    return engine(target, spec, expect, skip_tokenizer_init=True, **options)


@pytest.mark.parametrize(
    ("mode", "weights"), [("direct", "fp8"), ("layerwise", "int8")]
)
def test_a_draft_with_its_own_head(target, tmp_path, monkeypatch, mode, weights):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    first, _ = save_draft(target, tmp_path / "first", 0, own_head=True)
    second, tensors = save_draft(target, tmp_path / "second", 1, own_head=True)
    with start(target, dflash(tmp_path / "first"), weights) as llm:
        trainer = Trainer(llm, mode, weights)
        config, draft = trainer.worker.vllm_config, trainer.draft
        kernel_format = [(n, x.clone()) for n, x in draft.named_parameters()]
        trainer.send(tensors)
        assert trainer.regret(second) < CLOSE

        with set_current_vllm_config(config), torch.no_grad():
            reload_weights(config, draft, kernel_format, None, False)
        assert trainer.regret(first) < CLOSE

        trainer.sleep()
        trainer.send(tensors)
        llm.collective_rpc("reload_weights")
        assert trainer.regret(second) < CLOSE


def test_a_dummy_draft_with_the_targets_head(target, tmp_path, monkeypatch):
    """Trainers often start an engine with no weights, and then send them."""
    monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    oracle, tensors = save_draft(target, tmp_path, 0, own_head=False)
    dummy = {"load_format": "dummy"}
    with start(target, dflash(tmp_path, draft_load_config=dummy), "int8") as llm:
        trainer = Trainer(llm, "direct", "int8")
        # The target's tables are not the draft's to change.
        trainer.send(tensors | dict.fromkeys([HEAD, EMBEDDING], torch.ones(VOCAB, 64)))
        assert trainer.regret(oracle) < CLOSE

        head = oracle.target.lm_head.weight
        head.data = head.data.flip(0)
        update = dict(weights_iterator=[(HEAD, head.data)], is_checkpoint_format=False)
        llm.collective_rpc("reload_weights", kwargs=update)
        assert trainer.regret(oracle) < CLOSE


@pytest.mark.parametrize("quantized", ["as it loads", "head"])
def test_a_draft_beside_a_quantized_target(target, tmp_path, monkeypatch, quantized):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "auto")
    save_draft(target, tmp_path / "first", 0, own_head=False)
    oracle, tensors = save_draft(target, tmp_path / "second", 1, own_head=False)
    options = dict(dtype="bfloat16", quantization="fp8")
    if quantized == "head":
        target, options["quantization"] = shutil.copytree(target, tmp_path / "t"), None
        stored, _ = fp8_tensor(oracle.target.lm_head.weight.data)
        stored["input_scale"] = torch.tensor(0.02)
        head = {f"lm_head.{name}": tensor for name, tensor in stored.items()}
        tiny.rewrite(target, lambda saved: saved | head)
        config = dict(quant_method="modelopt", quant_algo="FP8", ignore=["model*"])
        tiny.edit(target, {"quantization_config": config})
    with start(str(target), dflash(tmp_path / "first"), "fp8", **options) as llm:
        trainer = Trainer(llm, "layerwise", "fp8", has_shortlist=quantized != "head")
        trainer.send(tensors)
        assert trainer.regret(oracle) < CLOSE


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
def test_dspark_keeps_its_vocabulary_map_through_sleep(tmp_path, monkeypatch, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    target, folder = tiny.save_target(tmp_path / "target"), tmp_path / "draft"
    options = dict(markov_head_type="gated", draft_vocab_size=128)
    oracle = SpeculatorsOracle(target, folder, "dspark", **options)
    with start(target, dspark(folder, 8), "int8", OUR_DSPARK) as llm:
        trainer = Trainer(llm, mode, "int8", has_shortlist=False)
        trainer.sleep()
        llm.collective_rpc("reload_weights")
        saved = load_file(folder / "model.safetensors")
        tensors = {n: x.data for n, x in oracle.draft.named_parameters() if n in saved}
        for tensor in tensors.values():
            tensor.copy_(tensor.roll(1, 0))
        trainer.send(tensors)
        assert trainer.regret(oracle) < CLOSE


@pytest.mark.skipif(ON_GPU, reason="these families' oracles are for fp32")
@pytest.mark.parametrize(
    ("mode", "weights", "kind"),
    [("direct", "fp8", families.Qwen), ("layerwise", "int8", families.MiMo)],
)
def test_mtp_follows_the_targets_checkpoint(tmp_path, monkeypatch, mode, weights, kind):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    for shape in (families.SHAPE, families.QWEN):
        monkeypatch.setitem(shape, "vocab_size", VOCAB)
    first = kind(tmp_path / "first")
    with monkeypatch.context() as patch:  # So that the second has other weights.
        patch.setattr(torch, "manual_seed", lambda seed: None)
        second = kind(tmp_path / "second")
    live = our_mtp(first)
    spec = mtp(speculator_options=cheap(weights))
    options = dict(first.engine_options, skip_tokenizer_init=True)
    with engine(first.served_folder(), spec, live, **options) as llm:
        trainer = Trainer(llm, mode, weights)
        trainer.sleep()
        update = {"weights_path": second.served_folder()}
        llm.collective_rpc("reload_weights", kwargs=update)
        assert trainer.regret(second) < CLOSE
