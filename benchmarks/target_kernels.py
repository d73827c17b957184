"""Times whole steps of our engine, without its small-batch kernels and by default.

Qwen3.6-35B-A3B keeps all its layers, with random weights. Two engines need 80 GiB.
"""

import tempfile
from statistics import median

from benchmarks.engine_process import runner_of
from benchmarks.pairings import HYBRID, Pairing, arguments_of, in_fp8_blocks, parser_for
from benchmarks.report import Report
from benchmarks.step_timer import (
    IDLE_CYCLES,
    PROMPT_TOKENS,
    compare_steps,
    prepare_all,
    start,
    time_steps,
)
from benchmarks.verify import SAMPLINGS
from vllm.model_executor.layers.burst import experts, linear
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

TARGETS = {
    "small_batch_linear": "Qwen3.6-35B-A3B",
    "small_batch_experts": "Qwen3.6-35B-A3B-NVFP4",
}
CHANGES = {"Qwen3.6-35B-A3B": in_fp8_blocks}
# The second has too many rows for our kernels, and shows what passing them on costs.
BATCHES = 1, 3
# A busy host moves a step by more than our kernels do, for seconds at a time.
ROUNDS = 8


def layers_served(llm):
    model = runner_of(llm).model
    calls = [kernel.apply_weights for _, kernel in linear.kernels_of(model)]
    calls += [
        m.quant_method.apply for m in model.modules() if isinstance(m, RoutedExperts)
    ]
    ours = linear.SmallBatchLinear, experts.SmallBatches
    return sum(isinstance(call, ours) for call in calls)


def vary_drafts(llm):
    """A random draft repeats one token, whose rows would all choose alike."""
    speculator = runner_of(llm).speculator
    propose = speculator.propose
    speculator.propose = lambda *args, **named: propose(*args, **named).random_(100_000)


def gpu_time(engine):
    """Of a step at batch 1. The GPU idles so that it never waits for a slow host."""
    parts = engine.call(
        time_steps, 1, SAMPLINGS["greedy"], PROMPT_TOKENS, 2 * IDLE_CYCLES
    )
    return median(parts["step"]) - median(parts["idle"])


def compare(report, option, configs, home):
    pairing = Pairing(TARGETS[option], "Qwen3.6-35B-A3B-DFlash", "dflash", 7, HYBRID)
    target, drafter, spec = arguments_of(pairing, configs, home, CHANGES)
    options = dict(HYBRID, batches=BATCHES, kv_cache_memory_bytes=3 << 30)
    specs = spec | {"speculator_options": dict.fromkeys(TARGETS, False)}, spec
    pair = [start(True, target, drafter, each, **options) for each in specs]
    prepare_all(pair, BATCHES, ["greedy"])
    served = [engine.call(layers_served) for engine in pair]
    assert served[1] > served[0] == 0
    for engine in pair:
        engine.call(vary_drafts)
    for count in BATCHES:
        case = f"{TARGETS[option]}, B={count}"
        compare_steps(report, case, pair, count, "greedy", ROUNDS)
    report.add(f"{TARGETS[option]}, B=1, on the GPU", *map(gpu_time, pair), "ms a step")
    for engine in pair:
        engine.close()


def main():
    parser = parser_for(__doc__, TARGETS)
    args = parser.parse_args()
    report = Report("target_kernels", partial=True)
    with tempfile.TemporaryDirectory() as home:
        for option in args.only:
            compare(report, option, args.configs, home)


if __name__ == "__main__":
    main()
