"""Decides what an engine gets, before vLLM sizes anything by its config.

Each check returns the first cause that applies, in words that follow "since".
"""

from collections.abc import Mapping
from dataclasses import MISSING, fields, replace
from typing import Any, get_args

from pydantic.fields import FieldInfo

from vllm import envs
from vllm.config import SpeculativeConfig, VllmConfig
from vllm.config.burst.methods import BurstBeamConfig, BurstConfig, BurstRetrievalConfig
from vllm.config.burst.options import MAX_DRAFTS, SWITCH, NumBeams, Options, is_enabled
from vllm.config.burst.plan import RESULT, EnginePlan
from vllm.model_executor.drafters.description import UnsupportedDraft
from vllm.platforms import current_platform
from vllm.v1.spec_decode.burst.step_sizes import GRAPH_ROWS

# The fields of the speculative config that our code serves as stock's does, or that
# have no effect on our methods. An engine that sets any other runs on stock.
HONOURED_FIELDS = frozenset(
    """
    attention_backend code_revision draft_decode_context_parallel_size
    draft_enable_eplb draft_lm_head_quantization draft_load_config draft_model_config
    draft_parallel_config draft_sample_method draft_temperature_scale
    draft_tensor_parallel_size dspark_draft_topk enable_adaptive_verification
    enforce_eager fly_entropy_threshold fly_entropy_top_k index_share_for_mtp_iteration
    kv_cache_dtype max_model_len method model moe_backend num_speculative_tokens
    num_speculative_tokens_per_batch_size parallel_drafting prompt_lookup_max
    prompt_lookup_min quantization rejection_sample_method
    resolved_draft_num_redundant_experts revision speculator_options subfolder
    suffix_decoding_corpus_tokens suffix_decoding_max_cached_requests
    suffix_decoding_max_spec_factor suffix_decoding_max_tree_depth
    suffix_decoding_min_token_prob synthetic_acceptance_length
    synthetic_acceptance_rates target_model_config target_parallel_config
    use_local_argmax_reduction
    """.split()  # noqa: SIM905
)
HONOURED_VALUES = {
    "draft_sample_method": ("greedy", "probabilistic"),
    "rejection_sample_method": ("standard", "block", "synthetic"),
}
# The other formats store the parameters of stock's model, not a checkpoint's tensors.
CHECKPOINT_FORMATS = (
    *("auto", "dummy", "fastsafetensors", "hf", "instanttensor", "pt"),
    *("runai_streamer", "safetensors"),
)
# By `model_type`: the hybrids whose recurrent layers are gated delta nets or Mamba2.
# Others, such as KDA's, may size more than their state by K as they are built.
TREE_HYBRIDS = "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "nemotron_h"
# vLLM's warm-up reserves this many steps of K + 1 tokens for a request, and one token.
WARM_UP_STEPS = 6


def _first(causes: Mapping[str, object]) -> str | None:
    return next((cause for cause, applies in causes.items() if applies), None)


def _unknown_setting(spec: SpeculativeConfig) -> str | None:
    for name, known in HONOURED_VALUES.items():
        if (value := getattr(spec, name)) not in known:
            return f"{name} is {value!r}"
    for field in fields(spec):
        source: Any = field.default if isinstance(field.default, FieldInfo) else field
        has_factory = source.default_factory not in (None, MISSING)
        default = source.default_factory() if has_factory else source.default
        if field.name not in HONOURED_FIELDS and getattr(spec, field.name) != default:
            return f"{field.name} is set"
    return None


def draft_load_format(config: VllmConfig, spec: SpeculativeConfig) -> str:
    return (spec.draft_load_config or config.load_config).load_format


def _why_stock(config: VllmConfig, spec: SpeculativeConfig) -> str | None:
    method, parallel = spec.speculator_config, config.parallel_config
    if not is_enabled():
        return f"{SWITCH} is off"
    if not isinstance(method, BurstConfig):
        is_our_method = spec.method in ("dflash", "dspark", "mtp")
        name = spec.draft_model_config.architecture if is_our_method else spec.method
        return f"only vLLM has {name}"
    try:
        draft = method.describe(spec)
    except UnsupportedDraft as unsupported:
        return f"only vLLM runs {unsupported}"
    load_format, encoder = draft_load_format(config, spec), config.ec_transfer_config
    causes = {
        # Our attention, and the rows that a budget chooses, depend on the batch.
        "VLLM_BATCH_INVARIANT is on": envs.VLLM_BATCH_INVARIANT,
        "context parallelism is on": parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
        "watermarking is on": config.watermark_config is not None,
        "trace replay is on": config.model_config.enable_trace_replay,
        "the engine only encodes": config.is_mm_encoder_only
        or (encoder and encoder.is_encode_only),
        f"load_format is {load_format!r}": draft
        and load_format not in CHECKPOINT_FORMATS,
    }
    return _first(causes) or method.why_stock() or _unknown_setting(spec)


def _why_draft_chains(spec: SpeculativeConfig) -> str | None:
    """These options of stock's need the draft's own chain, with no tree or budget."""
    rule = spec.rejection_sample_method
    causes = {
        'draft_sample_method is not "greedy"': spec.draft_sample_method != "greedy",
        'rejection_sample_method is not "standard"': rule != "standard",
        "enable_adaptive_verification is on": spec.enable_adaptive_verification,
    }
    return _first(causes)


def _why_chains(config: VllmConfig, depth: int) -> str | None:
    """The runner adds the causes that show only once the target is loaded."""
    target, parallel = config.model_config, config.parallel_config
    kind = target.hf_text_config.model_type
    causes = {
        f"num_speculative_tokens is above {MAX_DRAFTS}": depth > MAX_DRAFTS,
        f"the recurrent layers of {kind} take only chains": (
            (target.is_hybrid or target.is_attention_free) and kind not in TREE_HYBRIDS
        ),
        "use_replayssm is on (with trees, a request has one state without it)": (
            config.cache_config.use_replayssm
        ),
        "states are rounded at random": config.mamba_config.enable_stochastic_rounding,
        # Such layers size their own state by K as they are built.
        "the target's latent attention is sparse": target.use_mla
        and hasattr(target.hf_text_config, "index_topk"),
        "the target's prompt attends both ways": target.is_mm_prefix_lm,
        "kv_sharing_fast_prefill is on": config.cache_config.kv_sharing_fast_prefill,
        "pipeline parallelism is on": parallel.pipeline_parallel_size > 1,
        "microbatches are on": parallel.use_ubatching,
        "sampling is sharded by batch": parallel.enable_batch_sharded_sampling,
        "auxiliary outputs are on": config.aux_output_config.enabled,
    }
    return _first(causes)


def _why_not_auto(
    config: VllmConfig, spec: SpeculativeConfig, depth: int
) -> str | None:
    parallel = config.parallel_config
    causes = {
        "num_speculative_tokens_per_batch_size is set": (
            spec.num_speculative_tokens_per_batch_size
        ),
        f"num_speculative_tokens is above {MAX_DRAFTS}": depth > MAX_DRAFTS,
        "pipeline parallelism is on": parallel.pipeline_parallel_size > 1,
        "experts span data-parallel ranks": parallel.data_parallel_size > 1
        and config.model_config.is_moe,
        "microbatches are on": parallel.use_ubatching,
        "sampling is sharded by batch": parallel.enable_batch_sharded_sampling,
        "LoRA is on": config.lora_config,
        "the scheduler is the user's own": config.scheduler_config.scheduler_cls,
    }
    return _why_draft_chains(spec) or _first(causes)


def _why_not_fixed(
    spec: SpeculativeConfig, spare: int, why_own_depth: str | None, can_fill: bool
) -> str | None:
    """`spare` is by how much the budget exceeds the draft's depth."""
    causes = {
        "it is below num_speculative_tokens": spare < 0,
        "neither context_lookup nor token_trees is on": spare and not can_fill,
        "verification is synthetic": spec.rejection_sample_method == "synthetic",
        "enable_adaptive_verification is on": spec.enable_adaptive_verification,
    }
    return (why_own_depth if spare > 0 else None) or _first(causes)


def _room_for_drafts(config: VllmConfig, max_num_tokens: int) -> tuple[int, str]:
    """Give the most drafts that fit one request's step, and the limit that binds."""
    assert config.speculative_config is not None
    draft_limit = config.speculative_config.speculator_config.max_model_len
    length = min(filter(None, (config.model_config.max_model_len, draft_limit)))
    threshold = config.scheduler_config.long_prefill_token_threshold
    rows = {
        # Half of a step is left for the other requests' prefills.
        "max_num_batched_tokens": max_num_tokens // 2,
        "long_prefill_token_threshold": threshold or max_num_tokens,
        "max_model_len": (length - 1) // WARM_UP_STEPS,
    }
    limit = min(rows, key=rows.__getitem__)
    return rows[limit] - 1, f"{limit} leaves no room for more"


def _choose_beams(
    config: VllmConfig, asked: int, depth: int, max_drafts: int
) -> tuple[NumBeams, str | None]:
    """Give the most beams whose rows, over all passes, are fewer than `max_drafts`."""
    causes = {
        "num_speculative_tokens is 1": depth == 1,
        # Such ranks would have to agree on the rows of each pass.
        "data parallelism is on": config.parallel_config.data_parallel_size > 1,
    }
    if cause := _first(causes):
        return 1, cause
    most = min(asked, (max_drafts - 1) // (depth - 1))
    beams = next(count for count in get_args(NumBeams) if count <= most)
    return beams, "verify_budget leaves no room for more" if beams < asked else None


def _has_gpu() -> bool:
    """`vllm-burst explain` gives the portable platform a card's capability."""
    return current_platform.is_cuda() or bool(current_platform.get_device_capability())


def _choose_draft_formats(options: Options) -> Options:
    """Without a GPU, the original weights and the full head are the fast ones."""
    weights, head = options.draft_weights, options.draft_head
    on_gpu = _has_gpu()
    has_fp8 = on_gpu and current_platform.supports_fp8()
    if weights == "fp8" and on_gpu and not has_fp8:
        raise ValueError('This GPU has no FP8. Set draft_weights to "int8".')
    if weights == "auto":  # Int8 is slower than stock above 128 rows.
        weights = "fp8" if has_fp8 else "original"
    if head == "auto":
        head = "shortlist" if on_gpu else "full"
    return replace(options, draft_weights=weights, draft_head=head)


def _make_plan(
    config: VllmConfig, spec: SpeculativeConfig, asked: Options
) -> EnginePlan:
    method, given = spec.speculator_config, spec.speculator_options or {}
    assert isinstance(method, BurstConfig)
    depth, why_own_depth = method.choose_depth(), method.why_own_depth()
    budget, scheduler = asked.verify_budget, config.scheduler_config

    # What the user left out is on where it can work, and is known to gain.
    no_gpu = not _has_gpu() and given.get("verify_budget") is None
    by_default = "there is no GPU" if no_gpu else _why_draft_chains(spec)
    causes: dict[str, str | None] = {}
    for name in ("context_lookup", "token_trees"):
        if given.get(name) and spec.draft_sample_method != "greedy":
            raise ValueError(f'{name} needs draft_sample_method "greedy".')
        if name not in given:
            causes[name] = by_default
        elif not given[name]:
            causes[name] = "speculator_options says so"
    has_lookup = not causes.get("context_lookup")
    can_fill = has_lookup or not causes.get("token_trees")
    causes["token_trees"] = (
        causes.get("token_trees")
        or _why_draft_chains(spec)
        or why_own_depth
        or _why_chains(config, depth)
    )
    has_trees = not causes["token_trees"]

    obstacle, wanted = None, depth
    if budget == "auto":
        obstacle = by_default or _why_not_auto(config, spec, depth)
        wanted = MAX_DRAFTS if has_trees else depth
    elif budget is not None:
        obstacle = _why_not_fixed(spec, budget - depth, why_own_depth, can_fill)
        wanted = budget
    if obstacle and "verify_budget" in given:
        raise ValueError(f"verify_budget cannot be {budget!r}, since {obstacle}.")
    if obstacle:
        budget, wanted = None, depth
    is_hybrid = config.model_config.is_hybrid
    if has_trees and is_hybrid and budget is None and "token_trees" not in given:
        # With no limit on a step's rows, their record could take most of the memory.
        has_trees = False
        causes["token_trees"] = "recurrent layers need a verify_budget for them"
    num_tokens = scheduler.max_num_scheduled_tokens or scheduler.max_num_batched_tokens
    room, limit = _room_for_drafts(config, num_tokens)
    max_drafts = max(depth, min(wanted, room))
    causes["verify_budget"] = limit if max_drafts < wanted else obstacle

    beams: NumBeams = 1
    if has_trees and isinstance(method, BurstBeamConfig):
        beams, causes["draft_beams"] = _choose_beams(
            config, asked.draft_beams, depth, max_drafts
        )
    if "draft_context" not in given and not method.bounds_context_by_default:
        asked = replace(asked, draft_context=None)

    spec.num_speculative_tokens = depth  # The draft pass is sized by it.
    max_draft_seqs = method.max_num_draft_seqs(scheduler.max_num_batched_tokens)
    return EnginePlan(
        replace(
            _choose_draft_formats(asked),
            context_lookup=has_lookup,
            token_trees=has_trees,
            verify_budget=budget,
            draft_beams=beams,
        ),
        depth,
        max_drafts,
        min(scheduler.max_num_seqs, max_draft_seqs or scheduler.max_num_seqs),
        num_tokens,
        is_hybrid,
        {name: cause for name, cause in causes.items() if cause},
    )


def _why_stock_retrieves(spec: SpeculativeConfig, plan: EnginePlan) -> str | None:
    """With no draft model, the lookup and the trees are all that we would add."""
    if not isinstance(spec.speculator_config, BurstRetrievalConfig):
        return None
    for name in ("context_lookup", "token_trees"):
        if not getattr(plan.options, name):
            return f"{spec.method} needs {name}, which is off as {plan.causes[name]}"
    return None


def _allow_larger_graphs(config: VllmConfig, plan: EnginePlan) -> EnginePlan:
    """On most cards vLLM's graphs stop at 512 rows, and larger steps run eagerly."""
    compilation = config.compilation_config
    sizes = compilation.cudagraph_capture_sizes or []
    users_limit = max(sizes, default=compilation.max_cudagraph_capture_size)
    defaults = current_platform.get_cudagraph_capture_defaults(config)
    request_limits = (
        compilation.decode_cudagraph_capture_request_sizes,
        compilation.max_decode_cudagraph_capture_requests,
        defaults.max_decode_requests,
    )
    prefill_limits = (
        users_limit,
        compilation.prefill_cudagraph_capture_token_sizes,
        compilation.max_prefill_cudagraph_capture_tokens,
        defaults.max_prefill_tokens,
    )
    if not plan.options.token_trees and all(n is None for n in prefill_limits):
        # With no trees, a step with a prefill takes a graph of one of vLLM's sizes.
        compilation.max_prefill_cudagraph_capture_tokens = GRAPH_ROWS[-1]
    if users_limit is not None:  # vLLM would let the widest steps exceed it.
        if compilation.max_decode_cudagraph_capture_tokens is None:
            compilation.max_decode_cudagraph_capture_tokens = users_limit
    elif all(n is None for n in request_limits):
        compilation.max_decode_cudagraph_capture_requests = min(
            config.scheduler_config.max_num_seqs, GRAPH_ROWS[-1] // (plan.depth + 1)
        )
        return replace(plan, has_larger_graphs=True)
    return plan


def resolve_plan(config: VllmConfig) -> None:
    """Decide for an engine, and tell vLLM. Configs derived from it keep the result."""
    spec = config.speculative_config
    if spec is None or hasattr(spec, RESULT):
        return
    is_our_method = isinstance(spec.speculator_config, BurstConfig)
    asked = Options.parse(spec.speculator_options or {} if is_our_method else {})
    result = _why_stock(config, spec) or _make_plan(config, spec, asked)
    if isinstance(result, EnginePlan):
        result = _why_stock_retrieves(spec, result) or result
    if isinstance(result, EnginePlan):
        result.set_vllm_k(spec, result.max_drafts)
        if result.has_auto_budget:
            result = _allow_larger_graphs(config, result)
    setattr(spec, RESULT, result)
