"""Everything that is changed in vLLM for the whole process. See `PATCHES`."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from vllm import ModelRegistry
from vllm.config import SpeculativeConfig, VllmConfig
from vllm.config.burst.methods import BurstConfig, BurstDFlashConfig
from vllm.config.burst.options import is_enabled
from vllm.config.burst.plan import find_plan, why_stock, with_vllm_k
from vllm.config.burst.resolve import draft_load_format, resolve_plan
from vllm.engine.arg_utils import EngineArgs
from vllm.logger import init_logger
from vllm.model_executor.drafters.description import (
    DRAFT_ARCHITECTURES,
    check_saved_config,
)
from vllm.platforms import current_platform
from vllm.plugins.burst import metrics
from vllm.plugins.burst.patching import Patch
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.utils.math_utils import round_up
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.spec_decode.burst.messages import BurstSpecDecodingStats
from vllm.v1.spec_decode.burst.step_sizes import GRAPH_ROWS
from vllm.v1.worker.gpu.spec_decode import speculator_config
from vllm.v1.worker.gpu.spec_decode.dflash.config import DFlashSpeculatorConfig
from vllm.v1.worker.worker_base import WorkerBase

SCHEDULERS = "vllm.v1.core.sched.burst"
RUNNER = "vllm.v1.worker.gpu.spec_decode.burst.runner.BurstModelRunner"
# `vllm-burst train` reads a target's hidden states under this method.
FEATURE_METHOD = "burst_features"
FEATURE_CONFIG = "vllm.entrypoints.burst.train.feature_method.FeatureConfig"
STOCK_MODELS = {
    "dflash": "vllm.plugins.burst.stock_model:StockDFlashModel",
    "dflash2": "vllm.plugins.burst.stock_model:StockDFlash2Model",
    "dspark": "vllm.plugins.burst.stock_model:StockDSparkModel",
}
MODELS = {
    **{name: STOCK_MODELS[kind] for name, kind in DRAFT_ARCHITECTURES.items()},
    "BurstDFlashModel": "vllm.model_executor.drafters.dflash:DFlashDrafter",
    "BurstDFlash2Model": "vllm.model_executor.drafters.dflash2:DFlash2Drafter",
    "BurstDSparkModel": "vllm.model_executor.drafters.dspark:DSparkDrafter",
}
# By method: our config, and the `model_type` of the targets that it serves. These
# cannot go by the draft's architecture, since DeepSeek-V4 has one for both methods.
DRAFTS_INSIDE_TARGETS = {
    "dspark": ("BurstDSparkConfig", ["deepseek_v4"]),
    "mtp": (
        "BurstMTPConfig",
        [
            *("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"),
            *("deepseek_v3", "deepseek_v32", "deepseek_v4"),
            *("mimo", "mimo_v2", "mimo_v2_flash"),
        ],
    ),
}
# These configs serve their methods on every target.
METHODS = {
    "draft_model": "BurstStandaloneConfig",
    "eagle": "BurstEagleConfig",
    "eagle3": "BurstEagle3Config",
    "ngram": "BurstNgramConfig",
    "ngram_gpu": "BurstNgramGPUConfig",
    "suffix": "BurstSuffixConfig",
}

logger = init_logger(__name__)


def _resolve_plan(post_init: Callable[..., None], config: VllmConfig) -> None:
    """vLLM has no hook that sees the whole config before it sizes things by K."""
    if config.model_config is not None and not config.model_config.is_submodel_config:
        resolve_plan(config)
    post_init(config)


def _default_k(resolve: Callable[..., None], spec: SpeculativeConfig) -> None:
    """vLLM asks the method's config for K, before the architecture has named ours."""
    resolve(spec)
    is_ours = spec.draft_model_config.architecture in DRAFT_ARCHITECTURES
    if spec.num_speculative_tokens is None and is_ours:
        spec.num_speculative_tokens = BurstDFlashConfig(spec).trained_depth or None


def _graph_query_lens(
    stock: Callable[..., dict[int, int]], config: VllmConfig, widest: int
) -> dict[int, int]:
    """Size graphs for chains of the draft's depth, not for the widest trees."""
    plan = find_plan(config.speculative_config)
    if plan is None or not plan.has_auto_budget:
        return stock(config, widest)
    num_reqs = config.scheduler_config.max_num_seqs
    return {
        widest: min(num_reqs, GRAPH_ROWS[-1] // widest + 1),
        plan.depth + 1: num_reqs,
    }


def _size_state_pages(
    align: Callable[..., None], config: VllmConfig, backend: type
) -> None:
    """vLLM sizes a hybrid's pages by K, and would not ask layers that take trees."""
    layers = config.compilation_config.static_forward_context.values()
    if any(hasattr(layer, "tree_requests") for layer in layers):
        # vLLM gives no page to a block that one step passes over, and a path may end
        # in any, so a block is no shorter than a tree. Real states make it far longer.
        cache, num_nodes = config.cache_config, config.num_speculative_tokens + 1
        cache.block_size = round_up(num_nodes, cache.block_size)
        config = with_vllm_k(config, 0)
    align(config, backend)


def _review_config(
    create: Callable[..., VllmConfig], flags: EngineArgs, *args: Any, **kwargs: Any
) -> VllmConfig:
    """Before any worker starts, say why stock serves, or check the draft's files."""
    from vllm.model_executor.drafters.checkpoint import check_folder
    from vllm.model_executor.drafters.shipped import find_draft

    flags.spec_model = flags.spec_model and find_draft(flags.spec_model)
    given = flags.speculative_config or {}
    if isinstance(given.get("model"), str):
        flags.speculative_config = given | {"model": find_draft(given["model"])}
    try:
        config = create(flags, *args, **kwargs)
    finally:  # vLLM has now fetched the draft's config, and may have tripped on it.
        given = flags.speculative_config or {}
        if is_enabled() and (model := given.get("model") or flags.spec_model):
            check_saved_config(model, given.get("revision"))
    if (spec := config.speculative_config) is None:
        return config
    if reason := why_stock(spec):
        logger.info("vllm-burst is inactive, since %s.", reason)
        return config
    method = spec.speculator_config
    assert isinstance(method, BurstConfig)
    draft, source = method.describe(spec), spec.draft_model_config
    # A draft in object storage has a local folder, but no weights in it.
    has_files = draft_load_format(config, spec) not in ("dummy", "pt")
    if draft and has_files and not source.model_weights:
        check_folder(Path(source.model), draft)
    return config


@cache
def _combine(ours: type, chosen: type) -> type:
    if issubclass(chosen, ours):
        return chosen
    if issubclass(ours, chosen):
        return ours
    return type(f"Burst{chosen.__name__}", (ours, chosen), {})


def _mix_in(
    name_ours: Callable[[Any], str],
    new: Callable[..., Any],
    chosen: type,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Put our subclass in front of the class that vLLM or the user has chosen.

    `worker_cls` and `scheduler_cls` take one class each, and stay the user's.
    """
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, VllmConfig) and find_plan(argument.speculative_config):
            assert argument.speculative_config is not None
            ours = name_ours(argument.speculative_config.speculator_config)
            chosen = _combine(resolve_obj_by_qualname(ours), chosen)
    return new(chosen) if new is object.__new__ else new(chosen, *args, **kwargs)


def _name_scheduler(method: BurstConfig) -> str:
    return f"{SCHEDULERS}.{method.own_scheduler}"


def _patch_runner(
    init: Callable[..., None], worker: WorkerBase, *args: Any, **kwargs: Any
) -> None:
    """Only a worker imports the runner's module, which takes several seconds."""
    init(worker, *args, **kwargs)
    if find_plan(worker.vllm_config.speculative_config):
        from vllm.v1.worker.gpu.model_runner import GPUModelRunner

        Patch(GPUModelRunner, "__new__", partial(_mix_in, lambda _: RUNNER)).install()


PATCHES = (
    Patch(DFlashSpeculatorConfig, "resolve_num_speculative_tokens", _default_k),
    Patch(VllmConfig, "__post_init__", _resolve_plan),
    Patch(VllmConfig, "get_decode_cudagraph_query_lens", _graph_query_lens),
    Patch(type(current_platform), "_align_hybrid_block_size", _size_state_pages),
    Patch(EngineArgs, "create_engine_config", _review_config),
    Patch(Scheduler, "__new__", partial(_mix_in, _name_scheduler)),
    Patch(WorkerBase, "__init__", _patch_runner),
    Patch(PrometheusStatLogger, "__init__", metrics.add_metrics),
    Patch(PrometheusStatLogger, "record", metrics.record_metrics),
)


def install() -> None:
    for patch in PATCHES:
        patch.install()
    for architecture, model in MODELS.items():
        ModelRegistry.register_model(architecture, model)
    for method, (name, model_types) in DRAFTS_INSIDE_TARGETS.items():
        table = speculator_config._CONFIG_BY_TARGET_MODEL_TYPE.setdefault(method, {})
        table.update(dict.fromkeys(model_types, f"{BurstConfig.__module__}.{name}"))
    for method, name in METHODS.items():
        speculator_config._CONFIG_BY_METHOD[method] = f"{BurstConfig.__module__}.{name}"
    speculator_config.register_speculative_method(FEATURE_METHOD, FEATURE_CONFIG)
    # The front end decodes statistics by this annotation, and would drop our fields.
    annotations = SchedulerStats.__annotations__
    annotations["spec_decoding_stats"] = BurstSpecDecodingStats | None
