"""What the serving benchmark compares: pairs of models, engines and traffic."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import widened
from benchmarks.verify import SAMPLINGS
from vllm.model_executor.drafters.shipped import shipped_config

MAX_MODEL_LEN, LONG_PROMPT = 32_768, 32_000
SIZES = [1, 2, 4, *range(8, 128, 8), *range(128, 1024, 64), *range(1024, 2049, 128)]
FULL_GRAPHS = {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": SIZES}


class Side(NamedTuple):
    # This is laid over the pair's speculative config, unless it names another method.
    # None is plain decoding.
    spec: dict | None
    compilation: dict | None = None
    prompts: tuple[str, ...] = ("mixed", "editing", "long")
    is_ours: bool = False


class Case(NamedTuple):
    concurrency: int
    sampling: str
    num_requests: int  # that must finish
    prompts: str = "mixed"

    def __str__(self):
        prompts = {"mixed": "", "editing": ", editing", "long": ", 32k-token prompts"}
        return f"concurrency {self.concurrency}, {self.sampling}{prompts[self.prompts]}"


class Pair(NamedTuple):
    # It is given the small target's folder and one to write to.
    make: Callable[[Path, Path], tuple[Path, dict]]
    sides: dict[str, Side]
    cases: list[Case]


SAMPLED = SAMPLINGS["top-k and top-p"]
SAMPLING = {
    "greedy": SAMPLINGS["greedy"],
    "sampled": SAMPLED,
    "temperature 1": SAMPLINGS["top-p"],
    "repetition penalty": SAMPLED | {"repetition_penalty": 1.05},
}
SIDES = {
    "ours": Side({}, is_ours=True),
    "stock": Side({}),
    "stock, FP8 draft": Side({"quantization": "fp8"}, FULL_GRAPHS),
    "stock, adaptive": Side(
        dict(draft_sample_method="probabilistic", enable_adaptive_verification=True),
        {"cudagraph_capture_sizes": SIZES},
    ),
    "plain": Side(None, FULL_GRAPHS),
    "suffix": Side(
        dict(method="suffix", num_speculative_tokens=16), None, ("editing",)
    ),
    "ngram": Side(
        dict(method="ngram", num_speculative_tokens=16, prompt_lookup_max=5),
        None,
        ("editing",),
    ),
}
LOADS = {1: 12, 8: 48, 32: 128, 64: 192, 128: 320}
CASES = [
    *(
        Case(n, kind, count)
        for n, count in LOADS.items()
        for kind in ("greedy", "sampled")
    ),
    Case(1, "temperature 1", 10),
    *(Case(n, "repetition penalty", LOADS[n]) for n in (1, 8)),
    Case(1, "greedy", 8, "editing"),
    Case(1, "sampled", 2, "long"),
]


def make_dense(source, home):
    """Widen SmolLM2 and its DFlash draft to Qwen3-8B's shapes."""
    spec, target, draft = shipped_config("dflash"), home / "target", home / "draft"
    if not (draft / "model.safetensors").exists():
        # The target never writes the draft's mask token.
        small = json.loads(Path(spec["model"], "config.json").read_text())
        mask = small["dflash_config"]["mask_token_id"]
        shape = widened.QWEN3_8B | {"max_position_embeddings": MAX_MODEL_LEN}
        home.mkdir(parents=True, exist_ok=True)
        widened.widen_target(source, target, mask, "cuda", shape)
        widened.widen_draft(spec["model"], draft, "cuda", shape)
        torch.cuda.empty_cache()
    return target, spec | {"model": str(draft)}


PAIRS = {"dense": Pair(make_dense, SIDES, CASES)}
