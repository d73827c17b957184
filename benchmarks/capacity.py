"""How many requests of 2k tokens fit beside a hybrid pair, by vLLM's own count.

The engines have the public layers, states and KV heads. Everything else is narrow, so
this needs no GPU. Our records of a step's rows are taken out of our side's memory.
"""

import argparse
import json
import tempfile
from itertools import product
from pathlib import Path

from benchmarks.engine_process import EngineProcess, runner_of
from benchmarks.pairings import PAIRINGS
from benchmarks.report import Report
from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

REQUEST_TOKENS = 2048
# About what an 80 GB card has left beside either target in FP8.
MEMORY = 32 << 30
NARROW = dict(hidden_size=128, intermediate_size=128, vocab_size=256)
FEW_EXPERTS = dict(num_experts=8, moe_intermediate_size=32)
# The least that holds one request on every side, and the rows of our largest step.
NUM_BLOCKS, MAX_ROWS = 48, 512
OURS = {"speculator_options": {"verify_budget": "auto"}}


def save_narrow_pair(configs, pairing, home):
    target, draft = (
        json.loads((configs / f"{name}.json").read_text())
        for name in (pairing.target, pairing.draft)
    )
    [name], text = target["architectures"], target["text_config"] | NARROW
    text |= {"architectures": [name.replace("ConditionalGeneration", "CausalLM")]}
    text["rope_parameters"] = {"rope_type": "default"}
    draft["dflash_config"]["mask_token_id"] = 0
    no_tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    narrow = text | FEW_EXPERTS if "num_experts" in text else text, draft | NARROW
    for folder, config in zip(("target", "draft"), narrow, strict=True):
        (home / folder).mkdir()
        (home / folder / "config.json").write_text(json.dumps(config | no_tokens))


def count(llm):
    core = llm.llm_engine.engine_core.engine_core
    cache = core.scheduler.kv_cache_config
    block_bytes = max(group.page_size_bytes for group in cache.kv_cache_groups)
    records = [
        tensor.nbytes
        for family in getattr(runner_of(llm), "tree_layers", ())
        for record in getattr(family, "records", {}).values()
        for tensor in record
    ]
    assert bool(records) == hasattr(runner_of(llm), "trees")
    blocks = (MEMORY - sum(records)) // block_bytes
    fitting = get_max_concurrency_for_kv_cache_config(core.vllm_config, cache)
    return fitting * blocks / cache.num_blocks


def requests_of(is_ours, pairing, home, **options):
    spec = dict(method="dflash", num_speculative_tokens=pairing.drafts)
    engine = EngineProcess(
        is_ours,
        str(home / "target"),
        pairing.drafter,
        speculative_config=spec | {"model": str(home / "draft")} | OURS,
        load_format="dummy",
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=REQUEST_TOKENS,
        max_num_batched_tokens=MAX_ROWS,
        max_num_seqs=9,
        num_gpu_blocks_override=NUM_BLOCKS,
        kv_cache_dtype=pairing.options.get("kv_cache_dtype", "auto"),
        **options,
    )
    requests = engine.call(count)
    engine.close()
    return requests


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, help="a folder of the public configs")
    args, report = parser.parse_args(), Report("capacity")
    pairings = PAIRINGS["dflash2"], PAIRINGS["fp8-cache"]
    for pairing, caching in product(pairings, ("on", "off")):
        with tempfile.TemporaryDirectory() as folder:
            save_narrow_pair(args.configs, pairing, home := Path(folder))
            options = {"enable_prefix_caching": caching == "on"}
            ours = requests_of(True, pairing, home, **options)
            for name, replay in ("default", False), ("replay", True):
                stock = requests_of(
                    False, pairing, home, use_replayssm=replay, **options
                )
                case = f"{pairing.target}, prefix caching {caching}, stock's {name}"
                report.add(case, stock, ours, "requests", more_is_better=True)


if __name__ == "__main__":
    main()
