"""Times the steps of two engines with random weights, which take turns on one GPU."""

import re
from collections import defaultdict
from itertools import pairwise, product
from statistics import median

import torch

from benchmarks.engine_process import EngineProcess, runner_of
from benchmarks.verify import SAMPLINGS
from vllm import SamplingParams

PROMPT_TOKENS, NEW_TOKENS = 512, 200
ALLOCATION_STEP = 20  # The one whose draft has its allocations counted.
IDLE_CYCLES = 6_000_000  # About 3 ms.


def start(ours, target, drafter, spec, batches, synthetic=True, **options):
    """A random draft is never accepted, so the verifier is told how many to take.

    Trees cannot be verified in that way.
    """
    drafts = spec["num_speculative_tokens"]
    width = spec.get("speculator_options", {}).get("verify_budget", drafts) + 1
    compilation = options.pop("compilation_config", {})
    told = dict(
        rejection_sample_method="synthetic",
        synthetic_acceptance_length=float(min(5, drafts)),
    )
    return EngineProcess(
        ours,
        target,
        drafter,
        speculative_config=spec | told if synthetic else spec,
        load_format="dummy",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_num_seqs=max(batches),
        max_num_batched_tokens=8192,
        kernel_config=dict(enable_jit_warmup=False, enable_cutedsl_warmup=False),
        compilation_config=dict(
            compilation, cudagraph_capture_sizes=[count * width for count in batches]
        ),
        **{"max_model_len": 1024} | options,
    )


def spread_logits(runner):
    """Random weights give flat logits. A large final norm makes them a model's."""
    for model in (runner.model, runner.speculator.model):
        for name, weight in model.named_parameters():
            if re.search(r"\bmodel\.norm\.weight$", name):
                weight.data.fill_(100)


def prepare(llm, batches, samplings):
    spread_logits(runner_of(llm))
    for count, name in product(batches, samplings):
        params = SamplingParams(max_tokens=12, ignore_eos=True, **SAMPLINGS[name])
        prompts = torch.randint(100_000, (count, PROMPT_TOKENS)).tolist()
        llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)
    torch.cuda.reset_peak_memory_stats()


def prepare_all(engines, batches, samplings):
    """Side by side, since each has kernels to compile."""
    for engine in engines:
        engine.submit(prepare, batches, samplings)
    for engine in engines:
        engine.result()


def allocations():
    return torch.cuda.memory_stats()["allocation.all.allocated"]


def time_steps(llm, count, sampling, context=PROMPT_TOKENS, idle_cycles=0):
    """Milliseconds of each step, draft and verification while all requests decode.

    Behind a small target, `idle_cycles` before each draft let the host get ahead.
    """
    runner, events, full = runner_of(llm), defaultdict(list), []
    verifier, propose = runner.rejection_sampler, runner.speculator.propose
    width, allocated = runner.num_speculative_steps + 1, []

    def timed(name, call, *args, **named):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        result = call(*args, **named)
        end.record()
        events[name].append((start, end))
        return result

    class TimedVerifier:
        def __call__(self, logits, *args):
            full.append(len(logits) == count * width)
            return timed("verify", verifier, logits, *args)

        def __getattr__(self, name):
            return getattr(verifier, name)

    def timed_propose(batch, *args, **named):
        if not batch.num_draft_tokens:
            return propose(batch, *args, **named)
        if idle_cycles:
            timed("idle", torch.cuda._sleep, idle_cycles)  # noqa: SLF001
        before = allocations() if len(full) == ALLOCATION_STEP else None
        drafts = timed("draft", propose, batch, *args, **named)
        if before is not None:
            allocated.append(allocations() - before)
        return drafts

    runner.rejection_sampler, runner.speculator.propose = TimedVerifier(), timed_propose
    prompts = torch.randint(100_000, (count, context)).tolist()
    params = SamplingParams(max_tokens=NEW_TOKENS, ignore_eos=True, **sampling)
    llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)
    torch.cuda.synchronize()
    runner.rejection_sampler, runner.speculator.propose = verifier, propose

    events["step"] = list(pairwise(start for start, _ in events["verify"]))
    steady = [a and b for a, b in pairwise(full)]
    return {
        name: [
            a.elapsed_time(b) for (a, b), ok in zip(spans, steady, strict=False) if ok
        ]
        for name, spans in events.items()
    } | {"allocations": allocated}


def compare_steps(report, case, pair, count, sampling, rounds):
    samples = [defaultdict(list), defaultdict(list)]
    for _, side in product(range(rounds * (1 if count > 8 else 3)), (0, 1)):
        parts = pair[side].call(time_steps, count, SAMPLINGS[sampling])
        for part, times in parts.items():
            samples[side][part] += times
    report.add(
        case,
        *(median(side["step"]) for side in samples),
        "ms a step",
        **{
            f"{part}_ms": [round(median(side[part]), 3) for side in samples]
            for part in ("draft", "verify")
        },
        draft_allocations=[max(side["allocations"], default=None) for side in samples],
    )
