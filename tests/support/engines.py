"""Starts small engines, and checks which classes serve in them."""

import os
from contextlib import ExitStack, contextmanager
from gc import collect  # The real one, since conftest.py later weakens `gc.collect`.
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

from tests.support import DEVICE
from vllm import LLM, SamplingParams
from vllm.config.burst.options import DRAFT_CHAINS
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.core.sched.burst import controller
from vllm.v1.core.sched.burst.scheduler import BurstScheduler
from vllm.v1.worker.gpu.spec_decode.burst.drafting import pass_count

OURS = ["BlockSpeculator", "BurstRejectionSampler", "DFlashDrafter"]
STOCK = ["DFlashSpeculator", "RejectionSampler", "StockDFlashModel"]
OUR_DFLASH2 = ["PathSpeculator", "BurstRejectionSampler", "DFlash2Drafter"]
OUR_DSPARK = ["PathSpeculator", "BurstRejectionSampler", "DSparkDrafter"]
STOCK_DFLASH2 = ["DFlash2Speculator", "RejectionSampler", "StockDFlash2Model"]
STOCK_DSPARK = ["DSparkSpeculator", "RejectionSampler", "StockDSparkModel"]
OUR_EAGLE3 = ["BurstEagleSpeculator", "BurstRejectionSampler", "Eagle3LlamaForCausalLM"]
STOCK_EAGLE3 = ["EagleSpeculator", "RejectionSampler", "Eagle3LlamaForCausalLM"]
RETRIEVAL = ["RetrievalSpeculator", "LearningRejectionSampler", "NoneType"]
NO_DRAFT = ["NoneType"] * 3
ON_GPU = DEVICE.type == "cuda"
# FlashAttention has no fp32, so exact comparisons run on the CPU.
DTYPE = "float16" if ON_GPU else "float32"
# What a GPU gets by default: trees, the lookup, the auto budget, 8-bit weights and the
# shortlist head. An engine has these unless its test says otherwise.
DEFAULTS = dict(verify_budget="auto", draft_weights="fp8", draft_head="shortlist")
DEFAULTS = {} if ON_GPU else DEFAULTS
# These make drafts comparable with an oracle's.
EXACT = DRAFT_CHAINS | dict(draft_weights="original", draft_head="full")


def cheap(weights="fp8"):
    """Give the options for the draft's own chain, in 8 bits and with a shortlist."""
    return EXACT | dict(draft_weights=weights, draft_head="shortlist")


def our_mtp(family):
    return ["BurstMTPSpeculator", "BurstRejectionSampler", family.mtp_class]


def dflash(draft, drafts=7, **options):
    return dict(
        method="dflash", model=str(draft), num_speculative_tokens=drafts, **options
    )


def mtp(drafts=3, **options):
    return dict(method="mtp", num_speculative_tokens=drafts, **options)


def dspark(draft, drafts=7, **options):
    return dflash(draft, drafts, **options) | {"method": "dspark"}


@contextmanager
def engine(target, spec=None, expect=OURS, burst="1", graphs=False, **options):
    """A GPU's engine always has CUDA graphs. With `graphs`, a CPU's has a stand-in."""
    defaults = dict(
        dtype=DTYPE,
        max_model_len=256,
        max_num_seqs=8,
        gpu_memory_utilization=0.05,
        kv_cache_memory_bytes=1 << 27,
        disable_log_stats=False,
        worker_extension_cls="tests.support.probe.Probe",
        compilation_config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
        kernel_config={"enable_jit_warmup": False},
    )
    llm, spec = None, spec and {"speculator_options": DEFAULTS} | spec
    stack = ExitStack()
    try:
        if not ON_GPU:
            # By a busy CPU's clock, the budget would now and then turn the draft off.
            clock = SimpleNamespace(perf_counter=count().__next__)
            stack.enter_context(patch.object(controller, "time", clock))
            stopped = SimpleNamespace(perf_counter=float)  # Every pass then pays.
            stack.enter_context(patch.object(pass_count, "time", stopped))
        if graphs and not ON_GPU:
            from tests.support.graphs import stand_in_graphs

            stack.enter_context(stand_in_graphs())
        with patch.dict(os.environ, VLLM_BURST=burst):
            llm = LLM(target, speculative_config=spec, **defaults | options)
        # Only the last stage of a pipeline drafts.
        last_stage = llm.collective_rpc("live_classes")[
            -options.get("tensor_parallel_size", 1) :
        ]
        assert all(live == expect for live in last_stage)
        is_ours = expect[1] in (OURS[1], RETRIEVAL[1])
        assert set(llm.collective_rpc("has_our_runner")) == {is_ours}
        scheduler = llm.llm_engine.engine_core.engine_core.scheduler
        assert isinstance(scheduler, BurstScheduler) == is_ours
        yield llm
    finally:
        if llm is not None:
            llm.llm_engine.engine_core.shutdown()
        del llm
        collect()
        cleanup_dist_env_and_memory()
        stack.close()


def configure(target, folder, drafts=3, method="dflash", spec=None, **options):
    """As far as an engine gets before it touches a device."""
    spec = dflash(folder, drafts, **spec or {}) | {"method": method}
    spec["model"] = folder and str(folder)
    spec = {key: value for key, value in spec.items() if value is not None}
    arguments = EngineArgs(target, speculative_config=spec, **options)
    return arguments.create_engine_config().speculative_config


def greedy(tokens, **options):
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, **options)


def generate(llm, prompts, params):
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    return llm.generate(inputs, params, use_tqdm=False)


def replies(outputs):
    return [list(output.outputs[0].token_ids) for output in outputs]


def counter(llm, name):
    return sum(m.value for m in llm.get_metrics() if m.name == f"vllm:{name}")


def record(llm, run, eager=True, script=None):
    """What `run` returns, and each draft made meanwhile beside its request's text.

    Given a `script` of texts, the verifier gets drafts from those in their place.
    """
    llm.collective_rpc("record_drafts", args=(eager, script))
    outputs = run()
    texts = {
        o.request_id: [*o.prompt_token_ids, *o.outputs[0].token_ids] for o in outputs
    }
    # The engine adds a suffix to request ids.
    drafted = [
        (texts[draft.request.rpartition("-")[0]], draft)
        for draft in llm.collective_rpc("take_drafts")[0]
    ]
    # Asynchronous scheduling drafts once more after a request's last token.
    return outputs, [(text, d) for text, d in drafted if d.anchor < len(text) - 1]
