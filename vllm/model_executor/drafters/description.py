"""What a draft checkpoint is. Nothing else in an engine reads a draft's config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from transformers import PreTrainedConfig

from vllm.config import ModelConfig
from vllm.model_executor.drafters.links import LinkKind
from vllm.transformers_utils.configs.speculators import SpeculatorsConfig
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

DEFAULT_ROPE_BASE = 1_000_000
MASK_KEYS = ("mask_token_id", "dspark_noise_token_id", "pard_token", "ptd_token_id")
# In the order of the runner's own lookup, which decides what we are given. With each,
# what takes its ids to the number of layers passed.
TAP_KEYS = {
    "eagle_aux_hidden_state_layer_ids": 0,
    "target_layer_ids": 1,
    "dspark_target_layer_ids": 1,
    "layer_ids": 0,
}
DFLASH2_ARCHITECTURE, DSPARK_ARCHITECTURE = "DFlash2DraftModel", "Qwen3DSparkModel"
MARKOV_KINDS = {
    "vanilla": LinkKind.VANILLA,
    "gated": LinkKind.GATED,
    "rnn": LinkKind.RNN,
}
# Candidates that DSpark's Markov head chooses among, unless `dspark_draft_topk` says.
MARKOV_SHORTLIST = 512
LONGEST_SHORTLIST = HIGHEST_RANK = 1024
# Two sizes of one vocabulary differ only by padding and added tokens.
VOCABULARY_SLACK = 1 / 16


class UnsupportedDraft(Exception):
    """A valid checkpoint that only stock's model can run."""


class WrongTarget(ValueError):
    """A draft that was made for a target of another size."""


@dataclass(frozen=True)
class LayerMask:
    """Which keys a layer's queries see."""

    window: int | None
    causal: bool


@dataclass(frozen=True)
class ConvShape:
    """DFlash2's convolutions along the block."""

    taps: int
    groups: int


@dataclass(frozen=True)
class LinkShape:
    """DFlash2's selector, or DSpark's Markov head."""

    kind: LinkKind
    rank: int
    shortlist: int

    def __post_init__(self) -> None:
        if min(self.rank, self.shortlist) < 1:
            raise ValueError(
                f"The draft's head has a rank of {self.rank} and a top-k of "
                f"{self.shortlist}. Both must be at least 1."
            )
        if self.shortlist > LONGEST_SHORTLIST:
            raise UnsupportedDraft(f"more than {LONGEST_SHORTLIST} candidates")
        if self.rank > HIGHEST_RANK:
            raise UnsupportedDraft(f"a head of rank above {HIGHEST_RANK}")


class _Keys(dict[str, Any]):
    """A config's values, whether they are nested or not."""

    def __init__(self, config: PreTrainedConfig):
        top = config.to_dict()
        for source in (top, top.get("eagle_config"), top.get("dflash_config")):
            self.update({k: v for k, v in (source or {}).items() if v is not None})

    def need(self, *names: str) -> Any:
        for name in names:
            if name in self:
                return self[name]
        raise ValueError(f"The draft's config.json has no {names[0]!r}.")


@dataclass(frozen=True)
class DraftDescription:
    hidden_size: int
    intermediate_size: int
    activation: str
    norm_eps: float
    num_heads: int
    num_kv_heads: int
    head_dim: int
    layers: tuple[LayerMask, ...]
    attention_bias: bool
    attention_sinks: bool
    value_scale: float
    rope: Mapping[str, Any]
    rope_is_neox: bool
    max_positions: int
    # Entry n is the target's residual stream after n layers.
    tapped_layers: tuple[int, ...]
    # z-lab trains on transformers' hidden states, whose last has passed the final norm.
    last_tap_is_normed: bool
    target_hidden_size: int
    vocab_size: int
    head_vocab_size: int
    has_own_head: bool
    mask_token_id: int
    embedding_scale: float
    logit_scale: float
    logit_cap: float | None
    convolution: ConvShape | None = None
    links: LinkShape | None = None
    # Of DSpark's confidence head: the hidden state, and perhaps the Markov row. Or 0.
    confidence_inputs: int = 0
    is_quantized: bool = False

    @classmethod
    def parse(cls, config: PreTrainedConfig) -> Self:
        """Read a z-lab, DeepSpec or `speculators` config, as vLLM has loaded it."""
        keys = _Keys(config)
        need = keys.need
        if not keys.get("use_aux_hidden_state", True):
            raise UnsupportedDraft("use_aux_hidden_state=false")
        hidden_size, num_heads = need("hidden_size"), need("num_attention_heads")
        from_speculators = isinstance(config, SpeculatorsConfig)
        multiplier = keys.get("output_multiplier", 1.0)
        cap = keys.get("final_logit_softcapping")
        heads: dict[str, Any] = {}
        if DFLASH2_ARCHITECTURE in keys.get("architectures", ()):
            heads = _dflash2_parts(keys)
        elif DSPARK_ARCHITECTURE in keys.get("architectures", ()):
            heads = _dspark_parts(keys)
        return cls(
            hidden_size=hidden_size,
            intermediate_size=need("intermediate_size"),
            activation=need("hidden_act"),
            norm_eps=need("rms_norm_eps"),
            num_heads=num_heads,
            num_kv_heads=keys.get("num_key_value_heads", num_heads),
            head_dim=keys.get("head_dim", hidden_size // num_heads),
            layers=_layer_masks(keys, need("num_hidden_layers"), from_speculators),
            attention_bias=keys.get("attention_bias", False),
            attention_sinks=keys.get(
                "attention_sink_bias", keys.get("add_swa_attention_sink_bias", False)
            ),
            value_scale=keys.get("attention_value_scale", 1.0),
            # MiMo's `backbone_rotary_base` is not the draft's: see docs/models.md.
            rope={"rope_theta": DEFAULT_ROPE_BASE, **keys.get("rope_parameters", {})},
            rope_is_neox=keys.get("is_neox_style", True),
            max_positions=need("max_position_embeddings"),
            tapped_layers=_tapped_layers(keys),
            last_tap_is_normed=keys.get("last_feature_normed", not from_speculators),
            target_hidden_size=keys.get("target_hidden_size", hidden_size),
            vocab_size=need("vocab_size"),
            head_vocab_size=need("draft_vocab_size", "vocab_size"),
            has_own_head=keys.get("has_own_lm_head", False),
            mask_token_id=need(*MASK_KEYS),
            embedding_scale=keys.get("input_embedding_scale", 1.0),
            # The multiplier comes before the cap, and `logit_scale` here after it.
            logit_scale=multiplier * keys.get("logit_scale", 1.0),
            logit_cap=cap / multiplier if cap and cap > 0 else None,
            is_quantized="quantization_config" in keys,
            **heads,
        )

    @property
    def feature_size(self) -> int:
        return len(self.tapped_layers) * self.target_hidden_size

    @property
    def has_non_causal_layer(self) -> bool:
        return not all(layer.causal for layer in self.layers)

    @property
    def reduces_vocabulary(self) -> bool:
        return self.head_vocab_size != self.vocab_size

    def check_fits(
        self, hidden_size: int, num_layers: int, vocab_size: int | None = None
    ) -> None:
        """Raise if this draft was made for a target of another size."""
        if self.target_hidden_size != hidden_size:
            raise WrongTarget(
                f"The draft reads features of hidden_size {self.target_hidden_size}, "
                f"but the target's hidden_size is {hidden_size}. "
                "Use a draft that was trained for this target."
            )
        if not 0 <= self.tapped_layers[0] <= self.tapped_layers[-1] <= num_layers:
            layer_ids = [n - 1 for n in self.tapped_layers]
            raise WrongTarget(
                f"The draft's target_layer_ids are {layer_ids}, "
                f"but the target's layers are 0 to {num_layers - 1}."
            )
        if not 0 <= self.mask_token_id < self.vocab_size:
            raise ValueError(
                f"The draft's mask_token_id {self.mask_token_id} is outside its "
                f"vocabulary of {self.vocab_size}."
            )
        if vocab_size and abs(self.vocab_size / vocab_size - 1) > VOCABULARY_SLACK:
            raise WrongTarget(
                f"The draft's vocab_size is {self.vocab_size}, but the target's is "
                f"{vocab_size}. Use a draft that was trained for this target."
            )


def trained_block_size(source: ModelConfig) -> int | None:
    """The rows of a block in training, if the checkpoint says."""
    keys = _Keys(source.hf_config)
    # vLLM drops the key from a `speculators` config, so the file is the last resort.
    found = keys.get("dspark_block_size", keys.get("block_size"))
    if found is None:
        saved = get_hf_file_to_dict("config.json", source.model, source.revision)
        found = (saved or {}).get("block_size")
    return found


def restore_dropped_keys(source: ModelConfig) -> None:
    """vLLM loses DSpark's `sliding_window_non_causal` as it converts the config."""
    name = "sliding_window_non_causal"
    if isinstance(source.hf_config, SpeculatorsConfig):
        saved = get_hf_file_to_dict("config.json", source.model, source.revision)
        setattr(source.hf_config, name, (saved or {}).get(name))


def markov_shortlist(config: PreTrainedConfig) -> int:
    return _Keys(config).get("dspark_draft_topk", MARKOV_SHORTLIST)


def _dflash2_parts(keys: _Keys) -> dict[str, Any]:
    groups, rest = divmod(keys.need("hidden_size"), keys.need("conv_group_size"))
    if rest:
        raise ValueError(
            f"The draft's conv_group_size {keys['conv_group_size']} does not divide "
            f"its hidden_size {keys['hidden_size']}."
        )
    if keys.need("draft_vocab_size", "vocab_size") != keys["vocab_size"]:
        raise ValueError(
            f"DFlash2 needs the whole vocabulary of {keys['vocab_size']}, but the "
            f"draft's draft_vocab_size is {keys['draft_vocab_size']}."
        )
    rank, top_k = keys.need("selector_rank"), keys.need("selector_top_k")
    return dict(
        convolution=ConvShape(keys.need("conv_kernel_size"), groups),
        links=LinkShape(LinkKind.SELECTOR, rank, top_k),
    )


def _dspark_parts(keys: _Keys) -> dict[str, Any]:
    """DeepSpec saves plain DFlash in this format, with a `markov_rank` of 0."""
    rank, kind = keys.need("markov_rank"), keys.get("markov_head_type", "vanilla")
    if kind.lower() not in MARKOV_KINDS:
        raise ValueError(
            f"The draft's markov_head_type is {kind!r}, which is none of "
            f"{', '.join(MARKOV_KINDS)}."
        )
    parts: dict[str, Any] = {}
    if rank:
        top_k = keys.get("dspark_draft_topk", MARKOV_SHORTLIST)
        parts["links"] = LinkShape(MARKOV_KINDS[kind.lower()], rank, top_k)
    if keys.get("enable_confidence_head"):
        extra = rank if keys.get("confidence_head_with_markov") else 0
        parts["confidence_inputs"] = keys.need("hidden_size") + extra
    return parts


def _tapped_layers(keys: Mapping[str, Any]) -> tuple[int, ...]:
    for name, shift in TAP_KEYS.items():
        if keys.get(name):
            return tuple(sorted({layer + shift for layer in keys[name]}))
    raise UnsupportedDraft("a draft that has no target_layer_ids")


def _layer_masks(
    keys: Mapping[str, Any], depth: int, from_speculators: bool
) -> tuple[LayerMask, ...]:
    types = keys.get("layer_types") or ["full_attention"] * depth
    if len(types) < depth:
        raise ValueError(f"The draft has {depth} layers but {len(types)} layer_types.")
    marked = [kind == "sliding_attention" for kind in types[:depth]]
    sliding = [True] * depth if keys.get("use_swa") and not any(marked) else marked
    window = keys.get("swa_window_size", keys.get("sliding_window"))
    if any(sliding) and window is None:
        raise ValueError("The draft has sliding layers but no 'sliding_window'.")

    causal = keys.get("is_causal", keys.get("causal"))
    if causal is None and keys.get("sliding_window_non_causal"):
        causal = False
    if causal is None or (causal and from_speculators):
        # `speculators` trains full layers in both directions whatever it says.
        causal_layers = marked
    else:
        causal_layers = [bool(causal)] * depth
    return tuple(
        LayerMask(window if slides else None, is_causal)
        for slides, is_causal in zip(sliding, causal_layers, strict=True)
    )
