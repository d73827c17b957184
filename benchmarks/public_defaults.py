"""Runs MiMo's and DeepSeek-V4's public shapes with our defaults and real verification.

The weights are random, and replies may use only a few tokens. They then repeat, and the
lookup's drafts are accepted. This shows that the shapes run, not what they gain. A run
fails if a reply's logprobs are far from those of its own prefill.
"""

import tempfile
from functools import partial
from statistics import mean

import torch

from benchmarks.engine_process import EngineProcess, runner_of
from benchmarks.pairings import CHANGES, PAIRINGS, arguments_of, parser_for
from benchmarks.report import Report
from benchmarks.step_timer import spread_logits
from vllm import SamplingParams
from vllm.entrypoints.burst.counters import read_acceptance

HAS_TREES = {"mimo": True, "deepseek-v4": False}
# DeepSeek-V4 compiles a kernel for half a minute for every 64 tokens in a step.
STEP_TOKENS = {"mimo": 512, "deepseek-v4": 128}
NUM_EXPERTS, MAX_REQUESTS, REPLY_TOKENS = 16, 8, 160
# These cross the sliding windows of 128, and DeepSeek's compressed blocks.
PROMPT_TOKENS = 5, 100, 127, 300, 600
FEW_TOKENS = list(range(1000, 1008))
# The logprob error may be this share of the error with a wrong prompt. Rounding gives
# stock's DeepSeek-V4 a tenth, and our small-batch kernels round unlike a prefill's.
MAX_ERROR_SHARE = 1 / 3
MIN_ACCEPTANCE_LENGTH = 1.2


def with_few_experts(config, change):
    change(config)
    if "n_routed_experts" in config:
        config["n_routed_experts"] = NUM_EXPERTS


def generate(llm, prompts, **options):
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    params = SamplingParams(temperature=0, ignore_eos=True, **options)
    return llm.generate(inputs, params, use_tqdm=False)


def logprob_error(llm, output, prompt):
    """Give the mean difference between decoding a reply and prefilling it."""
    reply = output.outputs[0]
    text = [*prompt, *reply.token_ids]
    [again] = generate(llm, [text], max_tokens=1, prompt_logprobs=0)
    tables = reply.logprobs, list(again.prompt_logprobs)[-len(reply.token_ids) :]
    decoded, prefilled = (
        torch.tensor(
            [row[t].logprob for row, t in zip(x, reply.token_ids, strict=True)]
        )
        for x in tables
    )
    return float((decoded - prefilled).abs().mean())


def measure(llm, has_trees):
    runner = runner_of(llm)
    assert (runner.trees is not None) == has_trees
    assert runner.plan.has_auto_budget and runner.plan.options.context_lookup
    spread_logits(runner)
    vocab_size = runner.model_config.get_vocab_size()
    prompts = [torch.randint(vocab_size, (n,)).tolist() for n in PROMPT_TOKENS]
    options = dict(max_tokens=REPLY_TOKENS, allowed_token_ids=FEW_TOKENS, logprobs=0)
    outputs = generate(llm, prompts, **options)
    length = read_acceptance(llm).tokens_a_step
    errors = [logprob_error(llm, each, each.prompt_token_ids) for each in outputs]
    # Each reply after another's prompt shows what a wrong context would give.
    others = zip(outputs, prompts[1:] + prompts[:1], strict=True)
    return length, mean(errors), mean(logprob_error(llm, *each) for each in others)


def main():
    args = parser_for(__doc__, HAS_TREES).parse_args()
    report = Report("public_defaults", partial=len(args.only) < len(HAS_TREES))
    changes = {k: partial(with_few_experts, change=each) for k, each in CHANGES.items()}
    for name in args.only:
        with tempfile.TemporaryDirectory() as home:
            pairing = PAIRINGS[name]
            target, drafter, spec = arguments_of(pairing, args.configs, home, changes)
            engine = EngineProcess(
                True,
                target,
                drafter,
                speculative_config=spec,
                load_format="dummy",
                skip_tokenizer_init=True,
                disable_log_stats=False,
                max_model_len=1024,
                max_num_seqs=MAX_REQUESTS,
                max_num_batched_tokens=STEP_TOKENS[name],
                kv_cache_memory_bytes=1 << 30,
                kernel_config=dict(
                    enable_jit_warmup=False, enable_cutedsl_warmup=False
                ),
                **pairing.options,
            )
            length, error, wrong = engine.call(measure, HAS_TREES[name])
            engine.close()
        details = dict(
            has_trees=HAS_TREES[name], logprob_error=error, with_wrong_prompts=wrong
        )
        report.add(name, 1, length, "tokens a step", True, **details)
        assert length > MIN_ACCEPTANCE_LENGTH and error < MAX_ERROR_SHARE * wrong


if __name__ == "__main__":
    main()
