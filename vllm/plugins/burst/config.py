"""Start-up checks and routing for `method="dflash"`. Loaded in every process."""

from typing import TYPE_CHECKING

from vllm.logger import init_logger
from vllm.model_executor.drafters.description import (
    DraftDescription,
    UnsupportedDraft,
    trained_block_size,
)
from vllm.plugins.burst import is_enabled
from vllm.v1.worker.gpu.spec_decode.dflash.config import DFlashSpeculatorConfig

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig, VllmConfig

logger = init_logger(__name__)


class BurstDFlashConfig(DFlashSpeculatorConfig):
    @property
    def speculator_class(self) -> str | None:  # type: ignore[override]
        if is_enabled():
            return "vllm.plugins.burst.runner.SpeculatorChoice"
        return DFlashSpeculatorConfig.speculator_class

    @classmethod
    def apply_options(cls, spec: "SpeculativeConfig") -> None:
        """Refuse a draft that does not fit its target before any weight is read."""
        super().apply_options(spec)
        if not is_enabled():
            return
        try:
            draft = DraftDescription.parse(spec.draft_model_config.hf_config)
        except UnsupportedDraft:
            return
        target = spec.target_model_config
        draft.check_fits(target.get_hidden_size(), target.get_total_num_hidden_layers())
        # The other rules have settings of their own that depend on K.
        if spec.rejection_sample_method in ("standard", "block"):
            cls._limit_to_trained_block(spec)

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

    def hash_factors(self) -> list[object]:
        return [*super().hash_factors(), self.speculator_class]


def draft_load_format(config: "VllmConfig") -> str:
    assert config.speculative_config is not None
    return (
        config.speculative_config.draft_load_config or config.load_config
    ).load_format


def reason_for_stock(config: "VllmConfig") -> str | None:
    """Name what makes this DFlash engine run on stock's code, if anything does."""
    spec, parallel = config.speculative_config, config.parallel_config
    assert spec is not None
    draft = spec.draft_model_config
    try:
        DraftDescription.parse(draft.hf_config)
    except UnsupportedDraft as unsupported:
        return str(unsupported)
    load_format = draft_load_format(config)
    present = {
        "a quantized draft": draft.quantization is not None,
        "context parallelism": parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
        "prefill_context_kv_only": spec.prefill_context_kv_only,
        "FLy verification": spec.fly_window_size is not None,
        "watermarking": config.watermark_config is not None,
        "trace replay": config.model_config.enable_trace_replay,
        # The other formats store stock's parameters, not the checkpoint's tensors.
        f"load_format={load_format}": load_format not in CHECKPOINT_FORMATS,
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
