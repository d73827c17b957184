"""What the serving benchmark compares: pairs of models, engines and traffic."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import widened, widened_eagle, widened_hybrid
from benchmarks.serving_schemas import WITH_SCHEMA, widen_tokenizer
from benchmarks.verify import SAMPLINGS
from vllm.model_executor.drafters.shipped import shipped_config

MAX_MODEL_LEN = 131_072
DENSE_SHAPE = widened.QWEN3_8B | {"max_position_embeddings": MAX_MODEL_LEN}
SIZES = [1, 2, 4, *range(8, 128, 8), *range(128, 1024, 64), *range(1024, 2049, 128)]
LARGE_GRAPHS = {"cudagraph_capture_sizes": SIZES}
FULL_GRAPHS = {"cudagraph_mode": "FULL"} | LARGE_GRAPHS


class Side(NamedTuple):
    # This is laid over the pair's speculative config, unless it names another method.
    # None is plain decoding.
    spec: dict | None
    compilation: dict | None = None
    prompts: tuple[str, ...] = ("mixed", "schema", "editing", "long")
    is_ours: bool = False
    options: dict | None = None  # These are laid over the pair's engine options.
    loads: tuple[int, ...] | None = None  # If given, it serves only so many at a time.


class Case(NamedTuple):
    concurrency: int
    sampling: str
    num_requests: int  # that must finish
    prompts: str = "mixed"
    prompt_tokens: int = 0  # Of a long prompt, with its filler.

    def __str__(self):
        length = f", {self.prompt_tokens // 1000}k-token prompts"
        kinds = {"editing": ", editing", "long": length}
        prompts = kinds.get(self.prompts, "")
        return f"concurrency {self.concurrency}, {self.sampling}{prompts}"


class Pair(NamedTuple):
    # It is given the small target's folder and one to write to.
    make: Callable[[Path, Path], tuple[Path, dict]]
    sides: dict[str, Side]
    cases: list[Case]
    drafter: str = "dflash"
    options: dict | None = None  # Of every side's engine.
    cache_gib: int = 42  # It holds eight prompts of 32k tokens.
    # The least share of the greedy tokens that the small model must choose too.
    min_agreement: float = 0.9
    is_hybrid: bool = False
    has_trees: bool = True


SAMPLED = SAMPLINGS["top-k and top-p"]
SAMPLING = {
    "greedy": SAMPLINGS["greedy"],
    "sampled": SAMPLED,
    "temperature 1": SAMPLINGS["top-p"],
    "repetition penalty": SAMPLED | {"repetition_penalty": 1.05},
    "presence penalty": SAMPLED | {"presence_penalty": 1.5},
    "JSON schema": SAMPLED | WITH_SCHEMA,
}
PENALTIES = "repetition", "presence"
FP8_DRAFT = {"quantization": "fp8"}
ADAPTIVE = dict(draft_sample_method="probabilistic", enable_adaptive_verification=True)
REPLAY = {"use_replayssm": True}
NGRAM = dict(method="ngram", num_speculative_tokens=16, prompt_lookup_max=5)
SUFFIX = dict(method="suffix", num_speculative_tokens=16)
# The usual winner comes early, so that fewer of the others are run twice. In a survey
# of every row, stock's defaults and `ngram` never won, nor plain decoding at low load.
SIDES = {
    "ours": Side({}, is_ours=True),
    "stock, FP8 draft": Side(FP8_DRAFT, FULL_GRAPHS),
    "stock, adaptive": Side(ADAPTIVE, LARGE_GRAPHS),
    "plain": Side(None, FULL_GRAPHS, loads=(32, 64, 128)),
    "suffix": Side(SUFFIX, prompts=("editing",)),
}
CHAIN_SIDES = {name: side for name, side in SIDES.items() if "mixed" in side.prompts}
CHAIN_SIDES["ours"] = Side({"speculator_options": {"token_trees": False}}, is_ours=True)
# Stock verifies all K drafts, found or not, so under load it needs a shorter chain or
# adaptive verification. `suffix` has the matches of `ngram`, and other replies' too.
NO_DRAFT_SIDES = {
    "ours": Side(dict(method="ngram", num_speculative_tokens=4), is_ours=True),
    "suffix": Side(SUFFIX, FULL_GRAPHS, loads=(1, 8)),
    "ngram": Side(NGRAM, FULL_GRAPHS, loads=(1, 8)),
    "suffix, K=3": Side(
        SUFFIX | {"num_speculative_tokens": 3}, FULL_GRAPHS, loads=(32, 64, 128)
    ),
    "suffix, adaptive": Side(
        SUFFIX | {"num_speculative_tokens": 8, "enable_adaptive_verification": True},
        LARGE_GRAPHS,
        loads=(32, 64, 128),
    ),
    "plain": Side(None, FULL_GRAPHS),
}
# Stock's K is fixed, so it has a side for each. Short chains suit high loads.
EAGLE3_SIDES = {"ours": SIDES["ours"]} | {
    f"stock, FP8 draft, K={depth}": Side(
        FP8_DRAFT | {"num_speculative_tokens": depth}, FULL_GRAPHS, loads=loads
    )
    for depth, loads in {3: None, 5: (1, 8), 1: (32, 64, 128)}.items()
}
EAGLE3_SIDES["stock, adaptive"] = Side(ADAPTIVE, LARGE_GRAPHS, loads=(128,))
EAGLE3_SIDES["plain"] = SIDES["plain"]
# Delta nets have no full graph of a step with a prefill, and to ask for one would also
# lose their piecewise graphs. Stock's defaults never won with the dense pair, so every
# side here has larger graphs. Without replay, the 27B's states for 32 do not fit.
HYBRID_SIDES = {
    "ours": SIDES["ours"],
    "replay, FP8 draft": Side(FP8_DRAFT, LARGE_GRAPHS, options=REPLAY),
    "replay, adaptive": Side(ADAPTIVE, LARGE_GRAPHS, options=REPLAY),
    "FP8 draft": Side(FP8_DRAFT, LARGE_GRAPHS, loads=(1, 8)),
    "plain, replay": Side(None, LARGE_GRAPHS, options=REPLAY, loads=(64, 128)),
    "plain": Side(None, LARGE_GRAPHS, loads=(64, 128)),
}
# By the requests at a time: how many must finish.
LOADS = {1: 12, 8: 48, 32: 128, 64: 192, 128: 320}
HYBRID_LOADS = {1: 8, 8: 32, 32: 72, 64: 112, 128: 176}


def load_cases(loads):
    kinds = "greedy", "sampled"
    return [Case(n, kind, count) for n, count in loads.items() for kind in kinds]


EDITING_CASE = Case(1, "greedy", 8, "editing")
# A long prefill is slow, so these have few requests. Greedy gives all sides one text.
LONG_CASES = [
    Case(1, "greedy", 4, "long", 32_000),
    Case(8, "greedy", 8, "long", 32_000),
    Case(1, "greedy", 1, "long", 128_000),
]
CASES = [
    *load_cases(LOADS),
    Case(1, "temperature 1", 10),
    *(Case(n, f"{x} penalty", LOADS[n]) for x in PENALTIES for n in (1, 8)),
    *(Case(n, "JSON schema", LOADS[n], "schema") for n in (1, 8)),
    EDITING_CASE,
    *LONG_CASES,
]


def make_dense(source, home):
    """Widen SmolLM2 and its DFlash draft to Qwen3-8B's shapes."""
    spec, target, draft = shipped_config("dflash"), home / "target", home / "draft"
    if not (draft / "model.safetensors").exists():
        # The target never writes the draft's mask token.
        small = json.loads(Path(spec["model"], "config.json").read_text())
        mask = small["dflash_config"]["mask_token_id"]
        home.mkdir(parents=True, exist_ok=True)
        widen_tokenizer(source, home / "tokenizer", DENSE_SHAPE["vocab_size"])
        widened.widen_target(source, target, mask, "cuda", DENSE_SHAPE)
        widened.widen_draft(spec["model"], draft, "cuda", DENSE_SHAPE)
        torch.cuda.empty_cache()
    return target, spec | {"model": str(draft)}


def make_eagle3(source, home):
    """Widen the shipped EAGLE-3 draft for the dense pair's target."""
    (target, _), spec = make_dense(source, home), shipped_config("eagle3")
    if not (draft := home / "eagle3").exists():
        widened_eagle.widen_draft(spec["model"], source, draft, "cuda", DENSE_SHAPE)
        torch.cuda.empty_cache()
    return target, spec | {"model": str(draft)}


def make_hybrid(shapes, drafter, source, home):
    """Widen SmolLM2 and one of its drafts to the `shapes` of a Qwen hybrid."""
    spec, home = shipped_config(drafter), home / shapes.public["model_type"]
    if not (home / "draft/model.safetensors").exists():
        widened_hybrid.save_pair(source, spec["model"], home, shapes, "cuda")
        torch.cuda.empty_cache()
    return home / "target", spec | {"model": str(home / "draft")}


def hybrid_pair(shapes, drafter, cache_gib, long_cases=(), **options):
    return Pair(
        partial(make_hybrid, shapes, drafter),
        HYBRID_SIDES,
        [*load_cases(HYBRID_LOADS), *long_cases],
        drafter,
        # FlashInfer's prefill for the gated delta net compiles for minutes.
        {"additional_config": {"gdn_prefill_backend": "triton"}, **options},
        cache_gib=cache_gib,
        min_agreement=0.8,
        is_hybrid=True,
    )


PAIRS = {
    "dense": Pair(make_dense, SIDES, CASES),
    "chains": Pair(make_dense, CHAIN_SIDES, load_cases(LOADS), has_trees=False),
    "no-draft": Pair(make_dense, NO_DRAFT_SIDES, [*load_cases(LOADS), EDITING_CASE]),
    "eagle3": Pair(make_eagle3, EAGLE3_SIDES, load_cases(LOADS), "eagle3"),
    "hybrid": hybrid_pair(widened_hybrid.QWEN3_8_27B, "dflash2", 46, LONG_CASES),
    "moe": hybrid_pair(
        widened_hybrid.QWEN3_6_35B_A3B, "dflash", 40, kv_cache_dtype="fp8"
    ),
}
