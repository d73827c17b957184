"""The whole of `vllm-burst train`, on a tiny target that counts."""

import json
import os
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import DEVICE, hybrids, quantized, relative_error, tiny, training
from tests.support.engines import (
    DTYPE,
    ON_GPU,
    STOCK_DFLASH2,
    counter,
    engine,
    generate,
    greedy,
)
from tests.support.families import deepseek_v3
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.burst import engines
from vllm.entrypoints.burst.acceptance import Acceptance
from vllm.entrypoints.burst.chat_request import ChatRequest
from vllm.entrypoints.burst.main import main
from vllm.entrypoints.burst.train import own_prompts, pipeline, sizing
from vllm.entrypoints.burst.train.drafts import as_chains
from vllm.entrypoints.burst.train.features import WORKER_EXTENSION, FeatureSource, Taps
from vllm.entrypoints.burst.train.job import Job
from vllm.entrypoints.burst.train.progress import Progress
from vllm.entrypoints.burst.train.prompts import Prompts
from vllm.entrypoints.burst.train.replicas import Replicas
from vllm.entrypoints.burst.train.reply_log import Reply
from vllm.entrypoints.burst.train.trainer import MIN_STEPS_A_POINT, Trainer

pytestmark = pytest.mark.slow
SMALL = dict(
    dtype=DTYPE,
    max_model_len=128,
    max_num_seqs=16,
    gpu_memory_utilization=0.05,
    kv_cache_memory_bytes=1 << 26,
)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return training.save_target(tmp_path_factory.mktemp("target"))


@pytest.fixture
def data(tmp_path):
    return training.write_requests(tmp_path / "requests.jsonl", 20, temperature=0)


@pytest.fixture
def train(target, tmp_path, monkeypatch, capfd):
    """Runs the command in this process, and gives its exit status and output."""
    for name in ("CPU_ANCHORS", "MAX_ANCHORS"):
        monkeypatch.setattr(sizing, name, 48)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*words):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
        # Without --verbose, the command would silence this process's log for good.
        flags += ["--enforce-eager", "--verbose", "--held-out=2", "--max-tokens=24"]
        command = "vllm-burst", "train", target, f"--out={tmp_path / 'out'}", *flags
        monkeypatch.setattr(sys, "argv", [*command, *map(str, words)])
        # As in a process of its own, `sys.stdout` follows file descriptor 1.
        monkeypatch.setattr(sys, "stdout", sys.__stdout__)
        stdout = os.dup(1)  # The command points it at standard error.
        with pytest.raises(SystemExit) as stop:
            main()
        os.dup2(stdout, 1)
        os.close(stdout)
        return stop.value.code or 0, capfd.readouterr()

    return run


def files_in(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


@pytest.mark.parametrize(
    "kind", ["dense", "hybrid", "FP8", pytest.param("MLA", marks=pytest.mark.cpu_only)]
)
def test_features_and_logits_are_the_targets(tmp_path, kind):
    """Prefills come in chunks, and the second round's are in the prefix cache."""
    if kind == "hybrid":
        served = target = hybrids.save(
            hybrids.qwen3_next, tmp_path / "target", hybrids.DELTA_NET
        )
    elif kind == "MLA":
        served = target = tiny.save(deepseek_v3(), tmp_path / "target")
    else:
        served = target = tiny.save_target(tmp_path / "target")
    if kind == "FP8":
        served = quantized.quantize(target, quantized.fp8_tensor)
    texts = tiny.prompts(70, 9, 41)
    # The hybrid's logits are many times as large, and so is their rounding.
    temperature = 8 if kind == "hybrid" else 0.5
    replies = [Reply(text[:5], text[5:], temperature, top_k=4) for text in texts]
    taps = Taps((1, tiny.DEPTH), last_is_normed=True)
    arguments = EngineArgs(
        str(served),
        speculative_config=taps.speculative_config,
        worker_extension_cls=WORKER_EXTENSION,
        max_num_batched_tokens=32,
        skip_tokenizer_init=True,
        additional_config={"gdn_prefill_backend": "triton"},
        enforce_eager=True,
        **SMALL | ({"dtype": "float16"} if kind == "FP8" else {}),
    )
    with engines.running(arguments) as llm:
        source = FeatureSource(llm, taps, DEVICE)
        examples = source.examples(replies) + source.examples(replies)
        tables = source.tables()
    model = AutoModelForCausalLM.from_pretrained(target, use_kernels=False)
    # The engine quantizes an FP8 target's activations, and transformers does not.
    tolerance = 0.25 if kind == "FP8" else 5e-2 if ON_GPU else 1e-4
    assert relative_error(tables.head, model.lm_head.weight.data) < tolerance
    for text, example in zip(texts * 2, examples, strict=True):
        with torch.no_grad():
            seen = model(torch.tensor([text[:-1]]), output_hidden_states=True)
        features = torch.cat([seen.hidden_states[n][0] for n in taps.layers], 1)
        assert relative_error(example.features, features) < tolerance
        logits = seen.logits[0, 4:].gather(1, example.candidates[:, :4].cpu())
        assert relative_error(logits, seen.logits[0, 4:].topk(4).values) < tolerance
        shares = (logits / temperature).softmax(1)
        assert relative_error(example.probabilities[:, :4], shares) < 2 * tolerance


def test_the_engine_decodes_plainly_and_caches_no_features(tmp_path):
    def cached_layers(worker):
        groups = worker.model_runner.kv_cache_config.kv_cache_groups
        return sum(len(group.layer_names) for group in groups)

    target, prompts = tiny.save_target(tmp_path), tiny.prompts(5, 9)
    spec = Taps((1,)).speculative_config | {"speculator_options": None}
    live = ["IdleSpeculator", "RejectionSampler", "NoneType"]
    with engine(target, spec, live, graphs=True, skip_tokenizer_init=True) as llm:
        assert llm.collective_rpc(cached_layers) == [tiny.DEPTH]
        llm.collective_rpc("count_replays")
        generate(llm, prompts, greedy(8))
        assert llm.collective_rpc("take_replays")[0]["target"] == 7
        assert counter(llm, "spec_decode_num_draft_tokens") == 0


def test_tuning_survives_an_interruption(train, draft, data, tmp_path, monkeypatch):
    def step(trainer, *args, real=Trainer._step):
        steps.append(trainer.progress.num_steps)
        if len(steps) == 11:
            raise KeyboardInterrupt
        real(trainer, *args)

    steps, out, original = [], tmp_path / "out", files_in(draft)
    monkeypatch.setattr(Trainer, "_step", step)
    command = "--draft", draft, "--data", data, "--learning-rate=1e-2"
    status, printed = train(*command)
    assert status == 130 and "The same command resumes it" in printed.err
    assert Progress.load(out / "unfinished/latest.safetensors").num_steps == 10

    monkeypatch.setattr(pipeline.Answerer, "_start", only_held_out(out))
    status, printed = train(*command)
    record = json.loads((out / "training.json").read_text())
    assert status == 0 and steps[9:13] == [9, 10, 10, 11]
    assert (
        record["before"]["tokens_a_step"] < 1.5 < 4 < record["after"]["tokens_a_step"]
    )
    assert (record["weights"], record["num_replies"]) == ("trained", 16)
    best = max(point["acceptance_length"] for point in record["curve"])
    lengths = {p["num_steps"]: p["acceptance_length"] for p in record["curve"]}
    assert lengths[record["best_step"]] == best
    *_, flag, spec = shlex.split(printed.out)
    assert (flag, json.loads(spec)["model"]) == ("--speculative-config", str(out))
    assert files_in(draft) == original
    names = "config.json learning_curve.png model.safetensors training.json"
    assert sorted(files_in(out)) == names.split()
    prompt = json.loads(data.read_text().split("\n")[0])["messages"][0]["content"]
    assert not any(prompt.encode() in content for content in files_in(out).values())


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
def test_both_of_the_targets_ranks_train(train, draft, data, tmp_path, monkeypatch):
    def finish_step(replicas, learner, real=Replicas.finish_step):
        others.append(real(replicas, learner))
        return others[-1]

    others = []
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    monkeypatch.setattr(Replicas, "finish_step", finish_step)
    monkeypatch.setattr(pipeline, "_measure", lambda *_: (Acceptance((1, 1)), 2))
    words = "--draft", draft, "--data", data, "--method=dspark", "--learning-rate=1e-2"
    status, _ = train(*words, "--tensor-parallel-size=2", "--max-tokens=6")
    record = json.loads((tmp_path / "out/training.json").read_text())
    first, *_, last = record["curve"]
    assert (status, record["num_gpus"]) == (0, 2)
    assert last["loss"] < first["loss"] / 2
    assert sum(others) == pytest.approx(last["num_anchors"] / 2, rel=0.2)


def only_held_out(out, real=pipeline.Answerer._start):
    def start(*args):
        progress = Progress.load(out / "unfinished/latest.safetensors")
        assert progress.is_finished, "A reply was written twice."
        return real(*args)

    return start


def test_the_original_is_kept_unless_beaten(train, draft, data, tmp_path, monkeypatch):
    def measure(job, arguments, prompts, label):
        return Acceptance((5, 5 if label == "the original" else 4)), 2

    monkeypatch.setattr(pipeline, "_measure", measure)
    words = "--draft", draft, "--data", data, "--method=dspark", "--max-tokens=3"
    status, printed = train(*words, "--minutes=0.001")
    assert status == 0 and "Tuning did not help" in printed.out
    assert json.loads(shlex.split(printed.out)[-1])["method"] == "dflash"
    assert files_in(draft).items() < files_in(tmp_path / "out").items()


def test_features_that_overflow_are_named(train, draft, data, monkeypatch):
    def examples(*args, real=FeatureSource.examples):
        return [replace(each, features=each.features / 0) for each in real(*args)]

    monkeypatch.setattr(FeatureSource, "examples", examples)
    with pytest.raises(ValueError, match="hidden states are not finite"):
        train("--draft", draft, "--data", data, "--max-tokens=3")


def test_a_new_dflash2_draft_serves_in_stock(train, target, data):
    status, printed = train("--data", data, "--method=dflash2", "--json")
    record = json.loads(printed.out)
    assert status == 0 and record["before"] is None
    assert record["after"]["tokens_a_step"] > 4
    spec = record["speculative_config"] | {"speculator_options": None}
    with engine(target, spec, STOCK_DFLASH2, burst="0") as llm:
        generate(llm, [[100, 200, 3]], greedy(24))
        accepted = counter(llm, "spec_decode_num_accepted_tokens")
        assert accepted > 3 * counter(llm, "spec_decode_num_drafts")


def test_a_new_eagle3_draft_from_the_targets_own_prompts(train, tmp_path, monkeypatch):
    short = {
        name: own_prompts.Kind(kind.share, 4, kind.openings, kind.is_message)
        for name, kind in own_prompts.KINDS.items()
    }
    monkeypatch.setattr(own_prompts, "KINDS", short)
    monkeypatch.setattr("vllm.entrypoints.burst.train.reply_log.MAX_LOG_BYTES", 2000)
    monkeypatch.setattr("vllm.entrypoints.burst.train.new_configs.EAGLE_VOCAB_SIZE", 64)
    # Saving once then takes more than its share, which leaves only the last point.
    monkeypatch.setattr("vllm.entrypoints.burst.train.trainer.SAVING_SHARE", 1e-9)
    status, printed = train(
        "--method=eagle3", "--temperature=0", "--spec-tokens=4", "--json"
    )
    config = json.loads((tmp_path / "out/config.json").read_text())
    [proposal] = config["speculators_config"]["proposal_methods"]
    assert (config["draft_vocab_size"], proposal["speculative_tokens"]) == (64, 4)
    record = json.loads(printed.out)
    assert status == 0 and record["prompts"] == "the target's own"
    assert record["after"]["tokens_a_step"] > 3
    _, saved, last = record["curve"]
    assert last["acceptance_length"] > 3
    assert last["num_steps"] > saved["num_steps"] + MIN_STEPS_A_POINT


def test_the_measurement_covers_stop_strings_and_counts_what_it_served(target, draft):
    ask = ChatRequest.from_text("", "1 2")
    held_out = [
        replace(ask, sampling={"temperature": 0, "stop": ["5"]}),
        replace(ask, sampling={"temperature": 0, "stop": ["5"], "min_tokens": 99}),
        ChatRequest.from_text("", "1 " * SMALL["max_model_len"]),
    ]
    spec = {"method": "dflash", "model": draft}
    arguments = as_chains(EngineArgs(target, enforce_eager=True, **SMALL), spec)
    job, prompts = Job(Path(), 1, 24), Prompts(held_out, [], [], "")
    acceptance, count = pipeline._measure(job, arguments, prompts, "")
    assert count == 2 and acceptance.steps > 23
