"""What `vllm-burst train` gives in a few minutes on one GPU, with each command timed.

Each case can run alone, and keeps the others' rows.
"""

import argparse
import ast
import json
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import Qwen3Config

from benchmarks.acceptance import SPEC_BENCH_TASKS, count_tokens, read_rows, start
from benchmarks.pairings import HYBRID, in_fp8_blocks
from benchmarks.report import Report
from vllm.config.burst.options import DRAFT_CHAINS
from vllm.model_executor.drafters.description import DraftDescription
from vllm.model_executor.drafters.shipped import SHIPPED_TARGET, shipped_config
from vllm.platforms import current_platform

CASES = "review", "letters", "new", "large"
SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.95}
MAX_TOKENS = 256
COMMAND = "-c", "from vllm.entrypoints.burst.main import main; main()", "train"


def review_prompts():
    """Functions of a few lines from Python's standard library."""
    library = Path(sysconfig.get_path("stdlib"))
    files = [*library.glob("*.py"), *library.glob("[a-k]*/*.py")]
    for file in sorted(files):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef):
                code = ast.unparse(node)
                if 200 < len(code) < 900:
                    yield f"What could go wrong in this code?\n```python\n{code}\n```"


def letter_prompts(gsm8k_train):
    for [question] in read_rows(gsm8k_train, "question"):
        yield f"Describe this in a letter to a customer, without solving it: {question}"


def write_requests(file, prompts):
    rows = ({"messages": [{"role": "user", "content": p}]} | SAMPLING for p in prompts)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def train(args, target, out, minutes, *flags):
    """Give the command's record, and the details that each of its rows reports."""
    minutes, flags = minutes * args.time_scale, [*flags, *args.engine_flags]
    words = target, "--out", out, "--minutes", minutes, "--max-tokens", MAX_TOKENS
    began = time.monotonic()
    printed = subprocess.check_output(
        [sys.executable, *COMMAND, *map(str, [*words, *flags]), "--json"]
    )
    record = json.loads(printed)
    return record, dict(
        minutes=minutes,
        command_seconds=time.monotonic() - began,
        reply_tokens=record["num_reply_tokens"],
        trained_tokens=record["curve"][-1]["num_anchors"],
        engine_flags=shlex.join(args.engine_flags),
    )


def on_spec_bench(args, target, spec):
    """The acceptance length of greedy chains."""
    prompts = {}
    for task, turns in read_rows(args.spec_bench, "category", "turns"):
        key = "Spec-Bench", task if task in SPEC_BENCH_TASKS else "chat"
        prompts.setdefault(key, []).append(turns[0])
    engine = start(True, target, spec | {"speculator_options": DRAFT_CHAINS})
    totals = engine.call(count_tokens, prompts, 0.0, MAX_TOKENS)
    engine.close()
    return totals["Spec-Bench"].tokens_a_step


def tune(args, report, home, name, prompts):
    shipped = shipped_config("dflash")
    data = write_requests(home / "requests.jsonl", prompts)
    flags = "--data", data, "--draft", shipped["model"]
    record, details = train(args, args.target, home / "out", 5, *flags)
    report.add(
        f"Tuned on {name}, held-out prompts",
        *(record[side]["tokens_a_step"] for side in ("before", "after")),
        "tokens a step",
        more_is_better=True,
        **details,
    )
    specs = shipped, record["speculative_config"]
    report.add(
        f"Tuned on {name}, Spec-Bench",
        *(on_spec_bench(args, args.target, spec) for spec in specs),
        "tokens a step",
        more_is_better=True,
    )


def train_new(args, report, home):
    record, details = train(args, args.new_target, home / "out", 10, "--temperature", 0)
    report.add(
        "New draft for SmolLM2-360M-Instruct against plain decoding, Spec-Bench",
        1.0,
        on_spec_bench(args, args.new_target, record["speculative_config"]),
        "tokens a step",
        more_is_better=True,
        **details,
    )


def save_large_pair(configs, home):
    """The target has no weights, since vLLM makes random ones. The draft needs some."""
    from vllm.entrypoints.burst.train.block_learner import learned_shapes

    target, draft = home / "target", home / "draft"
    target.mkdir(), draft.mkdir()
    in_fp8_blocks(config := json.loads((configs / "Qwen3.8-27B.json").read_text()))
    (target / "config.json").write_text(json.dumps(config))
    shutil.copyfile(configs / "Qwen3.8-27B-DFlash2.json", draft / "config.json")
    shapes = learned_shapes(DraftDescription.parse(Qwen3Config.from_pretrained(draft)))
    tensors = {
        name: torch.empty(shape, dtype=torch.bfloat16).normal_(len(shape) == 1, 0.02)
        for name, shape in shapes.items()
    }
    save_file(tensors, draft / "model.safetensors", {"format": "pt"})
    return target, draft


def tune_large(args, report, home):
    target, draft = save_large_pair(args.configs, home)
    data = write_requests(home / "requests.jsonl", letter_prompts(args.gsm8k_train))
    flags = ["--data", data, "--draft", draft, "--held-out", 16, "--load-format=dummy"]
    flags += ["--tokenizer", args.target, "--language-model-only"]
    flags += ["--additional-config", json.dumps(HYBRID["additional_config"])]
    record, details = train(args, target, home / "out", 1.5, *flags)
    last = record["curve"][-1]
    report.add(
        "Qwen3.8-27B in FP8 with its DFlash2 draft, training against writing replies",
        record["num_reply_tokens"] / record["reply_seconds"],
        last["num_anchors"] / last["seconds"],
        "tokens/s",
        more_is_better=True,
        gpu_gib=current_platform.get_device_total_memory() / 2**30,
        **details,
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Any other flag goes to `vllm-burst train`."
    )
    parser.add_argument("gsm8k_train", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("spec_bench", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("configs", type=Path, help="a folder of the public configs")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--target", default=SHIPPED_TARGET)
    parser.add_argument("--new-target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument(
        "--time-scale", type=float, default=1, help="a factor on each case's minutes"
    )
    args, engine_flags = parser.parse_known_args()
    args.engine_flags = engine_flags
    report = Report("training", partial=True)
    for case in args.cases:
        with tempfile.TemporaryDirectory() as folder:
            context = args, report, Path(folder)
            if case == "review":
                tune(*context, "code review", review_prompts())
            elif case == "letters":
                tune(*context, "letters", letter_prompts(args.gsm8k_train))
            elif case == "new":
                train_new(*context)
            else:
                tune_large(*context)


if __name__ == "__main__":
    main()
