"""Our `SpeculatorConfig` for each method. It names our speculator, or else stock's."""

from abc import abstractmethod
from typing import TYPE_CHECKING, ClassVar

from vllm.config.burst.options import is_enabled
from vllm.config.burst.plan import find_plan
from vllm.logger import init_logger
from vllm.model_executor.drafters.description import (
    DRAFT_ARCHITECTURES,
    DraftDescription,
    UnsupportedDraft,
    restore_dropped_keys,
    trained_block_size,
)
from vllm.model_executor.layers.burst import measured
from vllm.v1.worker.gpu.spec_decode.dflash.config import DFlashSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.dflash2.config import DFlash2SpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.dspark.config import DSparkSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.eagle.config import (
    Eagle3SpeculatorConfig,
    EagleSpeculatorConfig,
)
from vllm.v1.worker.gpu.spec_decode.mtp.config import MTPSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.multi_module_mtp.config import (
    MultiModuleMTPSpeculatorConfig,
)
from vllm.v1.worker.gpu.spec_decode.ngram.config import (
    NgramGPUSpeculatorConfig,
    NgramSpeculatorConfig,
)
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.standalone_ar.config import (
    StandaloneARSpeculatorConfig,
)
from vllm.v1.worker.gpu.spec_decode.suffix.config import SuffixSpeculatorConfig

if TYPE_CHECKING:
    from vllm.config import ParallelConfig, SpeculativeConfig

logger = init_logger(__name__)

PACKAGE = "vllm.v1.worker.gpu.spec_decode.burst.drafting"
# Up to this `max_model_len`, the lookup has vLLM keep all tokens on the GPU, which
# takes 128 MiB for 1,024 requests. It reads longer texts from host memory.
MAX_DENSE_HISTORY = 32_768
# `ngram` tells matches apart up to this length, unless `prompt_lookup_max` is given.
LONGEST_MATCH = 16
# Each request searches the whole corpus of `suffix`, where stock's has an index. This
# is twice the default size.
MAX_CORPUS_TOKENS = 1 << 21
# vLLM runs these as Llama's or Qwen3's layers, under a head with no further step.
EAGLE_ARCHITECTURES = (
    *("EagleLlamaForCausalLM", "Eagle3LlamaForCausalLM", "LlamaForCausalLMEagle3"),
    *("Eagle3MiniMaxM2ForCausalLM", "Eagle3Qwen2_5vlForCausalLM"),
    *("Eagle3Qwen3vlForCausalLM", "Eagle3Qwen3ForCausalLM"),
)


class BurstConfig(SpeculatorConfig):
    """A subclass lists this first, and last the stock config that it extends."""

    label: ClassVar[str]
    own_speculator: ClassVar[str]
    own_scheduler: ClassVar[str] = "scheduler.BurstScheduler"
    bounds_context_by_default: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        inherited = (getattr(base, "supported_options", ()) for base in cls.__bases__)
        cls.supported_options = frozenset({"speculator_options"}).union(*inherited)

    @classmethod
    def describe(cls, spec: "SpeculativeConfig") -> DraftDescription | None:
        """Return None where the draft's layers are vLLM's, which also loads them."""
        return None

    def choose_depth(self) -> int:
        return self.num_speculative_tokens

    def why_stock(self) -> str | None:
        """Say why stock must serve, if this method has a cause of its own."""
        return None

    def why_own_depth(self) -> str | None:
        """Say why a request can have no trees, and no more drafts than the depth."""
        return None

    @property
    def speculator_class(self) -> str | None:  # type: ignore[override]
        if find_plan(self.spec_config):
            return f"{PACKAGE}.{self.own_speculator}"
        return super().speculator_class

    @property
    def prefer_dense_token_history(self) -> bool:  # type: ignore[override]
        plan, target = find_plan(self.spec_config), self.spec_config.target_model_config
        is_short = target.max_model_len <= MAX_DENSE_HISTORY
        return bool(plan and plan.options.context_lookup and is_short)

    def pcp_unsupported_reason(self, parallel_config: "ParallelConfig") -> str | None:
        """Stock serves these engines, and its answer depends on the exact class."""
        stock = type(self).__bases__[-1](self.spec_config)
        return stock.pcp_unsupported_reason(parallel_config)

    def hash_factors(self) -> list[object]:
        """MTP's layers and the target are compiled with the kernels chosen here."""
        if (plan := find_plan(self.spec_config)) is None:
            return super().hash_factors()
        options = plan.options
        linear: object = options.small_batch_linear and options.linear_crossover
        if options.small_batch_linear == "auto":
            linear = linear, sorted(measured.winning_shapes(measured.LINEAR).items())
        ours = [self.speculator_class, options.draft_weights, linear]
        if plan.has_recurrent_layers and options.token_trees:
            # Trees do without vLLM's fused op. K tells of a late fall back to chains.
            ours.append(self.spec_config.num_speculative_tokens)
        return [*super().hash_factors(), *ours]


class BurstDFlashConfig(BurstConfig, DFlashSpeculatorConfig):  # type: ignore[misc]
    label = "DFlash"
    own_speculator = "block.BlockSpeculator"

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

    @property
    def num_query_tokens(self) -> int:
        plan = find_plan(self.spec_config)
        beyond_depth = self.num_speculative_tokens - plan.depth if plan else 0
        return super().num_query_tokens - beyond_depth

    @property
    def trained_depth(self) -> int:
        """Give the drafts of a block in training, or 0 if the config does not say."""
        block_size = trained_block_size(self.spec_config.draft_model_config) or 0
        return block_size if self.sample_from_anchor else max(block_size - 1, 0)

    def choose_depth(self) -> int:
        """Attention within a block is two-way, so a longer one spoils every row."""
        spec, asked = self.spec_config, self.num_speculative_tokens
        trained = self.trained_depth
        # Synthetic verification has a rate for each of the K positions.
        if spec.rejection_sample_method == "synthetic" or not 0 < trained < asked:
            return asked
        logger.warning(
            "Lowering num_speculative_tokens from %d to %d, the most that the "
            "draft was trained for (its block_size is %d).",
            asked,
            trained,
            trained_block_size(spec.draft_model_config),
        )
        return trained


class BurstDFlash2Config(BurstDFlashConfig, DFlash2SpeculatorConfig):  # type: ignore[misc]
    label = "DFlash2"
    own_speculator = "path.PathSpeculator"


class BurstDSparkConfig(BurstDFlashConfig, DSparkSpeculatorConfig):  # type: ignore[misc]
    label = "DSpark"

    @property
    def own_speculator(self) -> str:  # type: ignore[override]
        if self.describe(self.spec_config) is None:
            return "embedded_dspark.EmbeddedDSparkSpeculator"
        return BurstDFlash2Config.own_speculator

    def why_own_depth(self) -> str | None:
        is_inside = self.describe(self.spec_config) is None
        return "the DSpark draft is inside the target" if is_inside else None

    @classmethod
    def describe(cls, spec: "SpeculativeConfig") -> DraftDescription | None:
        architecture = spec.draft_model_config.architecture
        if DRAFT_ARCHITECTURES.get(architecture) == "dspark":
            return super().describe(spec)
        if architecture != "DSparkDraftModel":  # This one is inside DeepSeek-V4.
            raise UnsupportedDraft(architecture)
        return None


class BurstBeamConfig(BurstConfig):
    """For the drafts that a `BeamSpeculator` runs."""

    own_scheduler = "pass_scheduler.PassScheduler"
    bounds_context_by_default = False

    @property
    def num_lookahead_tokens(self) -> int:
        plan = find_plan(self.spec_config)
        return plan.num_lookahead_tokens if plan else super().num_lookahead_tokens


class BurstMTPConfig(BurstBeamConfig, MTPSpeculatorConfig):  # type: ignore[misc]
    label = "MTP"
    own_speculator = "mtp.BurstMTPSpeculator"

    @classmethod
    def specialize(cls, spec: "SpeculativeConfig") -> type[SpeculatorConfig]:
        return BurstMultiModuleMTPConfig if spec.use_multi_module_mtp() else cls

    def why_own_depth(self) -> str | None:
        if self.spec_config.num_mtp_modules() > 1:  # vLLM's K decides how many draft.
            return "the target has several MTP layers"
        return None


class BurstMultiModuleMTPConfig(BurstMTPConfig, MultiModuleMTPSpeculatorConfig):  # type: ignore[misc]
    own_speculator = "mtp.BurstMultiModuleMTPSpeculator"


class BurstEagleConfig(BurstBeamConfig, EagleSpeculatorConfig):  # type: ignore[misc]
    label = "EAGLE"
    own_speculator = "eagle.BurstEagleSpeculator"

    def why_stock(self) -> str | None:
        name = self.spec_config.draft_model_config.architecture
        return None if name in EAGLE_ARCHITECTURES else f"only vLLM runs {name}"


class BurstEagle3Config(BurstEagleConfig, Eagle3SpeculatorConfig):  # type: ignore[misc]
    label = "EAGLE-3"


class BurstStandaloneConfig(BurstBeamConfig, StandaloneARSpeculatorConfig):  # type: ignore[misc]
    label = "draft_model"
    own_speculator = "standalone.BurstStandaloneSpeculator"

    def why_stock(self) -> str | None:
        draft = self.spec_config.draft_model_config
        if draft.is_hybrid or draft.is_attention_free or draft.use_mla:
            return "the draft model has layers other than plain attention"
        return None


class BurstRetrievalConfig(BurstConfig):
    """For the methods that have no draft model."""

    own_speculator = "retrieval.RetrievalSpeculator"
    own_scheduler = "retrieval.RetrievalScheduler"
    prefer_dense_token_history = True

    @property
    @abstractmethod
    def match_lengths(self) -> tuple[int, int]:
        """Give the shortest match that is offered, and the longest that is sought."""

    @property
    def corpus_tokens(self) -> int:
        """Give the room for finished replies, or 0 if requests share nothing."""
        return 0


class BurstNgramConfig(BurstRetrievalConfig, NgramSpeculatorConfig):  # type: ignore[misc]
    label = "ngram"

    @classmethod
    def configure(cls, spec: "SpeculativeConfig") -> None:
        """Stock fills in a bound that is left out, to keep poor matches from a chain.

        Our planner weighs a match by its length, so it takes only the user's bounds.
        """
        shortest = spec.prompt_lookup_min or 1
        longest = spec.prompt_lookup_max or max(shortest, LONGEST_MATCH)
        vars(spec).setdefault("burst_match_lengths", (shortest, longest))
        super().configure(spec)

    @property
    def match_lengths(self) -> tuple[int, int]:
        return vars(self.spec_config)["burst_match_lengths"]


class BurstNgramGPUConfig(BurstNgramConfig, NgramGPUSpeculatorConfig):  # type: ignore[misc]
    """vLLM has two names for the one method."""


class BurstSuffixConfig(BurstRetrievalConfig, SuffixSpeculatorConfig):  # type: ignore[misc]
    label = "suffix"

    @property
    def match_lengths(self) -> tuple[int, int]:
        return 1, self.spec_config.suffix_decoding_max_tree_depth

    @property
    def corpus_tokens(self) -> int:
        spec = self.spec_config
        is_shared = spec.suffix_decoding_max_cached_requests > 0
        return spec.suffix_decoding_corpus_tokens if is_shared else 0

    def why_stock(self) -> str | None:
        if self.corpus_tokens > MAX_CORPUS_TOKENS:
            return f"suffix_decoding_corpus_tokens is above {MAX_CORPUS_TOKENS}"
        return None
