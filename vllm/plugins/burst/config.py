"""Start-up checks and routing for the methods we serve. Loaded in every process."""

from typing import TYPE_CHECKING, ClassVar

from vllm.logger import init_logger
from vllm.model_executor.drafters.description import (
    DRAFT_ARCHITECTURES,
    DraftDescription,
    UnsupportedDraft,
    restore_dropped_keys,
    trained_block_size,
)
from vllm.plugins.burst import is_enabled, measured
from vllm.v1.worker.gpu.spec_decode.burst.options import MOST_DRAFTS, Options
from vllm.v1.worker.gpu.spec_decode.dflash.config import DFlashSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.dflash2.config import DFlash2SpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.dspark.config import DSparkSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.mtp.config import MTPSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.multi_module_mtp.config import (
    MultiModuleMTPSpeculatorConfig,
)
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig, VllmConfig

logger = init_logger(__name__)

PACKAGE = "vllm.v1.worker.gpu.spec_decode.burst"
BUDGET_NEEDS = "verify_budget needs {}."
# The lookup reads longer texts from host memory, where the base keeps them.
LONGEST_DENSE_HISTORY = 32_768


class BurstConfig(SpeculatorConfig):
    """Goes before one of stock's configs, whose speculator is the fallback."""

    label: ClassVar[str]
    own_speculator: ClassVar[str]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        inherited = (getattr(base, "supported_options", ()) for base in cls.__bases__)
        cls.supported_options = frozenset({"speculator_options"}).union(*inherited)

    @classmethod
    def apply_options(cls, spec: "SpeculativeConfig") -> None:
        super().apply_options(spec)
        options = Options.of(spec)
        if not is_enabled():
            return
        # A sampled draft must be verified as it was drawn.
        for name in ("context_lookup", "token_trees"):
            if getattr(options, name) and spec.draft_sample_method != "greedy":
                raise ValueError(f'{name} needs draft_sample_method "greedy".')
        if options.token_trees and spec.num_speculative_tokens > MOST_DRAFTS:
            raise ValueError(f"A token tree has at most {MOST_DRAFTS} drafts.")

    @property
    def prefer_dense_token_history(self) -> bool:  # type: ignore[override]
        spec = self.spec_config
        is_short = spec.target_model_config.max_model_len <= LONGEST_DENSE_HISTORY
        return is_enabled() and is_short and Options.of(spec).context_lookup

    @property
    def speculator_class(self) -> str | None:  # type: ignore[override]
        if is_enabled():
            return "vllm.plugins.burst.runner.SpeculatorChoice"
        return self.stock_speculator

    @property
    def stock_speculator(self) -> str | None:
        return super().speculator_class

    @classmethod
    def describe(cls, spec: "SpeculativeConfig") -> DraftDescription | None:
        """None where the draft's layers are the base's, which also loads them."""
        return None

    def hash_factors(self) -> list[object]:
        # MTP's layers and the target are compiled with the kernels that these choose.
        options = Options.of(self.spec_config)
        linear: object = options.small_batch_linear and options.linear_crossover
        if options.small_batch_linear == "auto":
            linear = linear, sorted(measured.here(measured.LINEAR).items())
        ours = [self.speculator_class, options.draft_weights, linear]
        return [*super().hash_factors(), *ours]


class BurstDFlashConfig(BurstConfig, DFlashSpeculatorConfig):  # type: ignore[misc]
    label = "DFlash"
    own_speculator = f"{PACKAGE}.speculator.BlockSpeculator"

    @classmethod
    def describe(cls, spec: "SpeculativeConfig") -> DraftDescription | None:
        return DraftDescription.parse(spec.draft_model_config.hf_config)

    @classmethod
    def apply_options(cls, spec: "SpeculativeConfig") -> None:
        """Refuse a draft that does not fit its target before any weight is read."""
        super().apply_options(spec)
        if not is_enabled():
            return
        restore_dropped_keys(spec.draft_model_config)
        try:
            draft = cls.describe(spec)
        except UnsupportedDraft:
            return
        if draft is not None:
            target = spec.target_model_config
            draft.check_fits(
                target.get_hidden_size(),
                target.get_total_num_hidden_layers(),
                target.get_vocab_size(),
            )
        # The other rules have settings of their own that depend on K.
        has_rule = spec.rejection_sample_method in ("standard", "block")
        if has_rule and not Options.of(spec).draft_depth:
            cls._limit_to_trained_block(spec)

    @property
    def num_query_tokens(self) -> int:
        depth = Options.of(self.spec_config).draft_depth or self.num_speculative_tokens
        return super().num_query_tokens - self.num_speculative_tokens + depth

    @classmethod
    def _limit_to_trained_block(cls, spec: "SpeculativeConfig") -> None:
        """Attention within a block is two-way, so a longer one spoils every row."""
        block_size = trained_block_size(spec.draft_model_config)
        if not block_size or not spec.num_speculative_tokens:
            return
        trained = block_size if cls(spec).sample_from_anchor else block_size - 1
        if 0 < trained < spec.num_speculative_tokens:
            logger.warning(
                "Lowering num_speculative_tokens from %d to %d, the most that the "
                "draft was trained for (its block_size is %d).",
                spec.num_speculative_tokens,
                trained,
                block_size,
            )
            spec.num_speculative_tokens = trained


class BurstDFlash2Config(BurstDFlashConfig, DFlash2SpeculatorConfig):  # type: ignore[misc]
    label = "DFlash2"
    own_speculator = f"{PACKAGE}.walk_speculator.WalkSpeculator"


class BurstDSparkConfig(BurstDFlashConfig, DSparkSpeculatorConfig):  # type: ignore[misc]
    label = "DSpark"

    @property
    def own_speculator(self) -> str:  # type: ignore[override]
        if self.describe(self.spec_config) is None:
            return "vllm.plugins.burst.embedded_dspark.EmbeddedDSparkSpeculator"
        return BurstDFlash2Config.own_speculator

    @classmethod
    def describe(cls, spec: "SpeculativeConfig") -> DraftDescription | None:
        architecture = spec.draft_model_config.architecture
        if DRAFT_ARCHITECTURES.get(architecture) == "dspark":
            return super().describe(spec)
        if architecture != "DSparkDraftModel":  # The one inside DeepSeek-V4.
            raise UnsupportedDraft(architecture)
        return None


class BurstMTPConfig(BurstConfig, MTPSpeculatorConfig):  # type: ignore[misc]
    label = "MTP"
    own_speculator = "vllm.plugins.burst.mtp_loop.LoopedMTPSpeculator"

    @classmethod
    def specialize(cls, spec: "SpeculativeConfig") -> type[SpeculatorConfig]:
        return BurstMultiModuleMTPConfig if spec.use_multi_module_mtp() else cls


class BurstMultiModuleMTPConfig(BurstMTPConfig, MultiModuleMTPSpeculatorConfig):  # type: ignore[misc]
    own_speculator = f"{PACKAGE}.mtp.BurstMultiModuleMTPSpeculator"


def draft_load_format(config: "VllmConfig") -> str:
    assert config.speculative_config is not None
    return (
        config.speculative_config.draft_load_config or config.load_config
    ).load_format


def reason_for_stock(config: "VllmConfig") -> str | None:
    """Name what makes an engine of our methods run on stock's code, if anything."""
    spec, parallel = config.speculative_config, config.parallel_config
    assert spec is not None and isinstance(spec.speculator_config, BurstConfig)
    try:
        draft = spec.speculator_config.describe(spec)
    except UnsupportedDraft as unsupported:
        return str(unsupported)
    load_format = draft_load_format(config)
    present = {
        "context parallelism": parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
        "prefill_context_kv_only": spec.prefill_context_kv_only,
        "FLy verification": spec.fly_window_size is not None,
        "watermarking": config.watermark_config is not None,
        "trace replay": config.model_config.enable_trace_replay,
        # The other formats store stock's parameters, not the checkpoint's tensors.
        f"load_format={load_format}": draft and load_format not in CHECKPOINT_FORMATS,
    }
    return next((name for name, found in present.items() if found), None)


CHECKPOINT_FORMATS = frozenset(
    {
        "auto",
        "dummy",
        "fastsafetensors",
        "hf",
        "instanttensor",
        "pt",
        "runai_streamer",
        "safetensors",
    }
)
