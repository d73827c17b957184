"""Settles the lookup, trees and budget of an engine, as its config is put together."""

from functools import wraps
from typing import Any

from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.plugins.burst import is_enabled
from vllm.plugins.burst.config import BUDGET_NEEDS, BurstConfig, reason_for_stock
from vllm.v1.worker.gpu.spec_decode.burst.budget.menu import GRAPH_ROWS
from vllm.v1.worker.gpu.spec_decode.burst.options import MOST_DRAFTS, Options
from vllm.v1.worker.gpu.spec_decode.dflash.config import DFlashSpeculatorConfig


def our_options(config: VllmConfig) -> Options | None:
    """None if the engine does not speculate, or stock's code serves it."""
    spec = config.speculative_config
    if spec and is_enabled() and isinstance(spec.speculator_config, BurstConfig):
        return None if reason_for_stock(config) else Options.of(spec)
    return None


def _has_block_draft(config: VllmConfig) -> bool:
    spec: Any = config.speculative_config
    method: Any = spec.speculator_config
    return isinstance(method, DFlashSpeculatorConfig) and bool(method.describe(spec))  # type: ignore[attr-defined]


def _may_take_trees(config: VllmConfig) -> bool:
    """As far as configs tell. trees.py decides once it has seen the layers."""
    target = config.model_config
    return _has_block_draft(config) and not (
        target.is_hybrid
        or target.is_attention_free
        or target.use_mla
        or target.uses_mrope
        or config.parallel_config.pipeline_parallel_size > 1
        or config.kv_transfer_config
    )


def _lacking_for_auto(config: VllmConfig) -> str | None:
    spec: Any = config.speculative_config
    parallel = config.parallel_config
    needs = {
        # How a sampled draft is judged depends on how many are, and seeds must hold.
        'draft_sample_method "greedy"': spec.draft_sample_method == "greedy",
        'rejection_sample_method "standard"': spec.rejection_sample_method
        == "standard",
        "enable_adaptive_verification off": not spec.enable_adaptive_verification,
        "no num_speculative_tokens_per_batch_size": not (
            spec.num_speculative_tokens_per_batch_size
        ),
        f"num_speculative_tokens of at most {MOST_DRAFTS}": spec.num_speculative_tokens
        <= MOST_DRAFTS,
        "no pipeline parallelism": parallel.pipeline_parallel_size == 1,
        "no experts across data-parallel ranks": parallel.data_parallel_size == 1
        or not config.model_config.is_moe,
        "no microbatches": not parallel.use_ubatching,
        "no sampling sharded by batch": not parallel.enable_batch_sharded_sampling,
        "no LoRA": config.lora_config is None,
        "vLLM's own scheduler": config.scheduler_config.scheduler_cls is None,
    }
    return next((need for need, met in needs.items() if not met), None)


def _lacking_for_fixed(config: VllmConfig, options: Options) -> str | None:
    spec: Any = config.speculative_config
    budget, depth = options.verify_budget, spec.num_speculative_tokens
    has_rule = spec.rejection_sample_method in ("standard", "block")
    needs = {
        "a block draft of its own": budget == depth or _has_block_draft(config),
        "context_lookup or token_trees to fill it": budget == depth
        or options.context_lookup
        or options.token_trees,
        f"to be at least num_speculative_tokens, {depth}": budget >= depth,
        'rejection_sample_method "standard" or "block"': has_rule,
        "enable_adaptive_verification off": not spec.enable_adaptive_verification,
    }
    return next((need for need, met in needs.items() if not met), None)


def _left_out(config: VllmConfig, given: Options) -> dict[str, Any]:
    """Without a GPU every row costs time, so they are on only if a budget asks."""
    spec: Any = config.speculative_config
    is_untuned = (
        spec.draft_sample_method == "greedy"
        and spec.rejection_sample_method == "standard"
        and not spec.enable_adaptive_verification
    )
    on_gpu = current_platform.is_cuda()
    on = is_untuned and (on_gpu or given.verify_budget is not None)
    fits = spec.num_speculative_tokens <= MOST_DRAFTS
    return {
        "context_lookup": on,
        "token_trees": on and fits and _may_take_trees(config),
        "verify_budget": "auto" if on_gpu and not _lacking_for_auto(config) else None,
    }


def _size_tree_graphs(config: VllmConfig, depth: int) -> None:
    """On most cards the base stops at 512 rows, and larger steps wait for the host."""
    compilation = config.compilation_config
    sizes = compilation.cudagraph_capture_sizes or []
    cap = max(sizes, default=compilation.max_cudagraph_capture_size)
    requests = (
        compilation.decode_cudagraph_capture_request_sizes,
        compilation.max_decode_cudagraph_capture_requests,
        current_platform.get_cudagraph_capture_defaults(config).max_decode_requests,
    )
    if cap is not None:  # The base would let the widest trees exceed the user's.
        if compilation.max_decode_cudagraph_capture_tokens is None:
            compilation.max_decode_cudagraph_capture_tokens = cap
    elif all(size is None for size in requests):
        compilation.max_decode_cudagraph_capture_requests = min(
            config.scheduler_config.max_num_seqs, GRAPH_ROWS[-1] // (depth + 1)
        )


def settle(config: VllmConfig) -> None:
    """The base knows only one K, so it is told the most drafts that a request gets."""
    given = our_options(config)
    if given is None or given.draft_depth:
        return
    spec: Any = config.speculative_config
    spec.speculator_options = _left_out(config, given) | (spec.speculator_options or {})
    options = Options.of(spec)
    if options.verify_budget is None:
        return
    most = depth = spec.num_speculative_tokens
    if options.verify_budget == "auto":
        lacking = _lacking_for_auto(config)
        if options.token_trees and _may_take_trees(config):
            # One request's tree must fit in a step, and in the base's warm-up.
            rows = config.scheduler_config.max_num_batched_tokens
            room = min(rows, config.model_config.max_model_len // 3) // 2
            most = max(depth, min(MOST_DRAFTS, room))
            _size_tree_graphs(config, depth)
    else:
        most, lacking = options.verify_budget, _lacking_for_fixed(config, options)
    if lacking:
        raise ValueError(BUDGET_NEEDS.format(lacking))
    spec.speculator_options["draft_depth"], spec.num_speculative_tokens = depth, most
    if options.verify_budget == "auto":  # Which tells the base that K varies.
        spec.num_speculative_tokens_per_batch_size = [(1, 1, most)]


def install() -> None:
    finish, widths = (
        VllmConfig.__post_init__,
        VllmConfig.get_decode_cudagraph_query_lens,
    )

    @wraps(finish)
    def settle_and_finish(config: VllmConfig) -> None:
        target = config.model_config
        if target is not None and not target.is_submodel_config:
            settle(config)
        finish(config)

    @wraps(widths)
    def widths_of_chains(config: VllmConfig, widest: int) -> dict[int, int]:
        """The graphs that stock would have. graphs.py adds the rest."""
        spec = config.speculative_config
        given = (spec and spec.speculator_options) or {}
        if given.get("verify_budget") != "auto" or "draft_depth" not in given:
            return widths(config, widest)
        requests = config.scheduler_config.max_num_seqs
        few = min(requests, GRAPH_ROWS[-1] // widest + 1)
        return {widest: few, given["draft_depth"] + 1: requests}

    if not hasattr(finish, "__wrapped__"):  # Plugins may be loaded more than once.
        VllmConfig.__post_init__ = settle_and_finish  # type: ignore[assignment, method-assign]
        VllmConfig.get_decode_cudagraph_query_lens = widths_of_chains  # type: ignore[assignment, method-assign]
