"""What a draft checkpoint is. Nothing else in an engine reads a draft's config."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from transformers import PreTrainedConfig

from vllm.config import ModelConfig
from vllm.model_executor.drafters.bigram import BigramKind
from vllm.transformers_utils.configs.speculators import SpeculatorsConfig
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict, try_get_local_file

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
# Every name under which vLLM registers one of the three models, and its drafter.
DRAFT_ARCHITECTURES: dict[str, str] = {
    "DFlashDraftModel": "dflash",
    "MuseGlimmerAssistantModel": "dflash",
    "DFlashMuseGlimmerAssistantModel": "dflash",
    "DFlash2DraftModel": "dflash2",
    "Qwen3DSparkModel": "dspark",
    "Qwen3OmniDSparkModel": "dspark",
}
# The nested objects of config.json that we read.
ROPE_SECTIONS = ("rope_parameters", "rope_scaling")
SECTIONS = ("transformer_layer_config", "dflash_config", "eagle_config", *ROPE_SECTIONS)
# The keys that we read whose values are numbers, booleans or lists of numbers.
NUMERIC_KEYS = re.compile(
    "|".join([*MASK_KEYS, *TAP_KEYS, "aux_hidden_state_layer_ids"])
    + r"""
    | (hidden|target_hidden|intermediate|vocab|draft_vocab|block|dspark_block)_size
    | num_(hidden_layers|attention_heads|key_value_heads) | head_dim | rms_norm_eps
    | attention_(bias|value_scale) | (add_swa_)?attention_sink_bias
    | (is_)?causal | use_swa | swa_window_size | sliding_window(_non_causal)?
    | max_position_embeddings | rope_theta | partial_rotary_factor | is_neox_style
    | use_aux_hidden_state | last_feature_normed | sample_from_anchor | has_own_lm_head
    | (input_embedding|logit)_scale | output_multiplier | final_logit_softcapping
    | conv_(kernel|group)_size | selector_(rank|top_k) | markov_rank | dspark_draft_topk
    | enable_confidence_head | confidence_head_with_markov
    """,
    re.VERBOSE,
)
MARKOV_KINDS = {
    "vanilla": BigramKind.VANILLA,
    "gated": BigramKind.GATED,
    "rnn": BigramKind.RNN,
}
# Candidates that DSpark's Markov head chooses among, unless `dspark_draft_topk` says.
MARKOV_SHORTLIST = 512
MAX_SHORTLIST = MAX_RANK = 1024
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
class BigramShape:
    """DFlash2's selector, or DSpark's Markov head."""

    kind: BigramKind
    rank: int
    shortlist: int

    def __post_init__(self) -> None:
        if min(self.rank, self.shortlist) < 1:
            raise ValueError(
                f"The draft's head has a rank of {self.rank} and a top-k of "
                f"{self.shortlist}. Both must be at least 1."
            )
        if self.shortlist > MAX_SHORTLIST:
            raise UnsupportedDraft(f"more than {MAX_SHORTLIST} candidates")
        if self.rank > MAX_RANK:
            raise UnsupportedDraft(f"a head of rank above {MAX_RANK}")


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
    # Other trainers, like stock, take the residual stream before that norm.
    last_tap_is_normed: bool
    target_hidden_size: int
    vocab_size: int
    head_vocab_size: int
    has_own_head: bool
    mask_token_id: int
    # The factor on the table's rows. None leaves it to the table: 1 for the draft's
    # own, and for a borrowed one the factor that the target's embedding applies.
    embedding_scale: float | None
    logit_scale: float
    logit_cap: float | None
    convolution: ConvShape | None = None
    bigram: BigramShape | None = None
    # Of DSpark's confidence head: the hidden state, and perhaps the Markov row. Or 0.
    confidence_inputs: int = 0
    is_quantized: bool = False

    @classmethod
    def parse(cls, config: PreTrainedConfig) -> Self:
        """Read a z-lab, DeepSpec or `speculators` config, as vLLM has loaded it."""
        check_numbers(config.to_dict(), "config.json")
        keys = _Keys(config)
        need = keys.need
        if not keys.get("use_aux_hidden_state", True):
            raise UnsupportedDraft("use_aux_hidden_state=false")
        hidden_size, num_heads = need("hidden_size"), need("num_attention_heads")
        from_speculators = isinstance(config, SpeculatorsConfig)
        multiplier = keys.get("output_multiplier", 1.0)
        cap = keys.get("final_logit_softcapping")
        heads: dict[str, Any] = {}
        if (drafter := drafter_of(keys)) == "dflash2":
            heads = _dflash2_parts(keys)
        elif drafter == "dspark":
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
            last_tap_is_normed=keys.get("last_feature_normed", _has_z_labs_taps(keys)),
            target_hidden_size=keys.get("target_hidden_size", hidden_size),
            vocab_size=need("vocab_size"),
            head_vocab_size=need("draft_vocab_size", "vocab_size"),
            has_own_head=keys.get("has_own_lm_head", False),
            mask_token_id=need(*MASK_KEYS),
            # `speculators` trains on the target's table as it is stored.
            embedding_scale=keys.get(
                "input_embedding_scale", 1.0 if from_speculators else None
            ),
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

    @property
    def needs_d2t(self) -> bool:
        """A head needs no map if it only leaves out added tokens, such as the mask."""
        return self.head_vocab_size < self.vocab_size * (1 - VOCABULARY_SLACK)

    def check_fits(self, hidden_size: int, num_layers: int, vocab_size: int) -> None:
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
        if abs(self.vocab_size / vocab_size - 1) > VOCABULARY_SLACK:
            raise WrongTarget(
                f"The draft's vocab_size is {self.vocab_size}, but the target's is "
                f"{vocab_size}. Use a draft that was trained for this target."
            )


def drafter_of(config: Mapping[str, Any]) -> str | None:
    """Which of our drafters a config.json is for, before or after vLLM converts it."""
    if (kind := config.get("speculators_model_type")) in DRAFT_ARCHITECTURES.values():
        return kind
    [name, *_] = config.get("architectures") or [""]
    if name == "DSparkDraftModel" and config.get("model_type") == "qwen3":
        return "dspark"
    return DRAFT_ARCHITECTURES.get(name)


def config_values(config: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Yield each value after its key and the path to it, such as "dflash_config."."""
    for key, value in config.items():
        if key in SECTIONS and isinstance(value, dict):
            for path, inner_key, inner_value in config_values(value):
                yield f"{key}.{path}", inner_key, inner_value
        elif value is not None:
            yield "", key, value


def check_numbers(config: Mapping[str, Any], file: str | Path) -> None:
    """Raise if a number or a boolean that we read is written as a string."""
    for path, key, value in config_values(config):
        in_rope = path.rstrip(".").endswith(ROPE_SECTIONS) and not key.endswith("type")
        items = value if isinstance(value, list) else [value]
        if (in_rope or NUMERIC_KEYS.fullmatch(key)) and str in map(type, items):
            raise ValueError(
                f"The draft's {file} has {json.dumps(value)} for {path + key!r}. "
                "Write numbers, true and false without quotes."
            )


def check_saved_config(model: str, revision: str | None = None) -> None:
    """Check a config.json that is local or in the hub's cache, without fetching it.

    vLLM and transformers compute with some values before `parse` sees them, and
    their errors then name neither the file nor the key.
    """
    file = try_get_local_file(model, "config.json", revision)
    if not isinstance(file, Path):
        return
    try:
        saved = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"The draft's {file} is not valid JSON: {error}") from error
    if drafter_of(saved):
        check_numbers(saved, file)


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
        bigram=BigramShape(BigramKind.SELECTOR, rank, top_k),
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
        parts["bigram"] = BigramShape(MARKOV_KINDS[kind.lower()], rank, top_k)
    if keys.get("enable_confidence_head"):
        extra = rank if keys.get("confidence_head_with_markov") else 0
        parts["confidence_inputs"] = keys.need("hidden_size") + extra
    return parts


def _has_z_labs_taps(keys: Mapping[str, Any]) -> bool:
    """A draft that was made for stock names its layers in vLLM's own key as well."""
    nested = keys.get("dflash_config", {}).get("target_layer_ids")
    return bool(nested) and not keys.get("eagle_aux_hidden_state_layer_ids")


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
