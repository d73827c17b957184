"""What a draft checkpoint is. Nothing else reads a draft's config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from transformers import PreTrainedConfig

from vllm.config import ModelConfig
from vllm.transformers_utils.configs.speculators import SpeculatorsConfig
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

DEFAULT_ROPE_BASE = 1_000_000
MASK_KEYS = ("mask_token_id", "dspark_noise_token_id", "pard_token", "ptd_token_id")


class UnsupportedDraft(Exception):
    """A valid checkpoint that only stock's model can run."""


@dataclass(frozen=True)
class LayerMask:
    """Which keys a layer's queries see."""

    window: int | None
    causal: bool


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

    @classmethod
    def parse(cls, config: PreTrainedConfig) -> Self:
        """Read a z-lab or `speculators` config, as vLLM has loaded it."""
        top = config.to_dict()
        nested = {**(top.get("eagle_config") or {}), **(top.get("dflash_config") or {})}
        keys = {
            k: v for source in (top, nested) for k, v in source.items() if v is not None
        }

        def need(*names: str) -> Any:
            for name in names:
                if name in keys:
                    return keys[name]
            raise ValueError(f"The draft's config.json has no {names[0]!r}.")

        if not keys.get("use_aux_hidden_state", True):
            raise UnsupportedDraft("use_aux_hidden_state=false")
        hidden_size, num_heads = need("hidden_size"), need("num_attention_heads")
        from_speculators = isinstance(config, SpeculatorsConfig)
        multiplier = keys.get("output_multiplier", 1.0)
        cap = keys.get("final_logit_softcapping")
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
            rope={"rope_theta": DEFAULT_ROPE_BASE, **keys.get("rope_parameters", {})},
            rope_is_neox=keys.get("is_neox_style", True),
            max_positions=need("max_position_embeddings"),
            tapped_layers=_tapped_layers(keys),
            last_tap_is_normed=not from_speculators,
            target_hidden_size=keys.get("target_hidden_size", hidden_size),
            vocab_size=need("vocab_size"),
            head_vocab_size=need("draft_vocab_size", "vocab_size"),
            has_own_head=keys.get("has_own_lm_head", False),
            mask_token_id=need(*MASK_KEYS),
            embedding_scale=keys.get("input_embedding_scale", 1.0),
            # The multiplier comes before the cap, and `logit_scale` here after it.
            logit_scale=multiplier * keys.get("logit_scale", 1.0),
            logit_cap=cap / multiplier if cap and cap > 0 else None,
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

    def check_fits(self, hidden_size: int, num_layers: int) -> None:
        """Raise if this draft was made for a target of another width or depth."""
        if self.target_hidden_size != hidden_size:
            raise ValueError(
                f"The draft reads features of hidden_size {self.target_hidden_size}, "
                f"but the target's hidden_size is {hidden_size}. "
                "Use a draft that was trained for this target."
            )
        if not 0 <= self.tapped_layers[0] <= self.tapped_layers[-1] <= num_layers:
            layer_ids = [n - 1 for n in self.tapped_layers]
            raise ValueError(
                f"The draft's target_layer_ids are {layer_ids}, "
                f"but the target's layers are 0 to {num_layers - 1}."
            )
        if not 0 <= self.mask_token_id < self.vocab_size:
            raise ValueError(
                f"The draft's mask_token_id {self.mask_token_id} is outside its "
                f"vocabulary of {self.vocab_size}."
            )


def trained_block_size(source: ModelConfig) -> int | None:
    """The rows of a block in training, if the checkpoint says."""
    config = source.hf_config.to_dict()
    # vLLM drops the key from a `speculators` config, so the file is the last resort.
    found = (config.get("dflash_config") or {}).get(
        "block_size", config.get("block_size")
    )
    if found is None:
        saved = get_hf_file_to_dict("config.json", source.model, source.revision)
        found = (saved or {}).get("block_size")
    return found


def _tapped_layers(keys: Mapping[str, Any]) -> tuple[int, ...]:
    """In the order of the runner's own lookup, which decides what we are given."""
    for name, shift in (
        ("eagle_aux_hidden_state_layer_ids", 0),
        ("target_layer_ids", 1),
        ("layer_ids", 0),
    ):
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
    if causal is None or (causal and from_speculators):
        # `speculators` trains full layers in both directions whatever it says.
        causal_layers = marked
    else:
        causal_layers = [bool(causal)] * depth
    return tuple(
        LayerMask(window if slides else None, is_causal)
        for slides, is_causal in zip(sliding, causal_layers, strict=True)
    )
