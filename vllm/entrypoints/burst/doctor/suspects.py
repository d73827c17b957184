"""The usual mistakes in a draft's config, each with the edit that would undo it."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from vllm.entrypoints.burst.doctor.replay import Wiring
from vllm.model_executor.drafters.checkpoint import MASK_FILE
from vllm.model_executor.drafters.description import (
    MASK_KEYS,
    TAP_KEYS,
    LayerMask,
    config_values,
)

ROPE_BASES = (10_000, 100_000, 500_000, 1_000_000, 5_000_000, 10_000_000)
ROTARY_SHARES = (1.0, 0.5, 0.25)
# `speculators` keeps the layers' settings in an object of their own.
LAYERS = "transformer_layer_config"


@dataclass(frozen=True)
class Suspect:
    name: str
    wiring: Wiring  # with this mistake undone
    # Values for config.json. Dots join the keys of nested objects.
    edits: Mapping[str, Any] = field(default_factory=dict)
    action: str | None = None  # for a mistake that is not in config.json

    @property
    def advice(self) -> str:
        edits = " and ".join(f"{k} to {json.dumps(v)}" for k, v in self.edits.items())
        return self.action or f"In the draft's config.json, set {edits}."


@dataclass(frozen=True)
class Suspects:
    saved: Mapping[str, Any]  # the draft's config.json
    target_depth: int
    target_rope: Mapping[str, Any]
    special_tokens: Sequence[int]
    # The factor on the embedding where the config gives none, and the target's own.
    table_scale: float
    target_scales: Sequence[float]
    # Some trainers leave the mask's embedding among the tensors, unread.
    stray_mask: torch.Tensor | None = None

    def of(self, wiring: Wiring) -> list[Suspect]:
        kinds = (self._rope, self._features, self._embedding, self._block, self._mask)
        return [suspect for kind in kinds for suspect in kind(wiring)]

    def _rope(self, wiring: Wiring) -> Iterator[Suspect]:
        neox, rope = not wiring.draft.rope_is_neox, wiring.draft.rope
        edits = self._set(["is_neox_style"], neox, self._for_layers)
        yield Suspect("RoPE layout", _with(wiring, rope_is_neox=neox), edits)
        for name, key, usual in (
            ("RoPE base", "rope_theta", ROPE_BASES),
            ("partial rotary", "partial_rotary_factor", ROTARY_SHARES),
        ):
            values = {*usual, self.target_rope.get(key, usual[0])}
            for value in sorted(values - {rope.get(key, 1.0)}):
                changed = _with(wiring, rope={**rope, key: value})
                yield Suspect(name, changed, self._set([key], value, self._for_layers))
        if rope.get("rope_type") == "yarn":
            # Some trainers interpolate the frequencies, and leave the amplitude at 1.
            factors = {1.0, round(1 + 0.1 * math.log(rope["factor"]), 4)}
            has_old_key = self._layers.get("rope_scaling")
            section = "rope_scaling" if has_old_key else "rope_parameters"
            for value in sorted(factors - {rope.get("attention_factor")}):
                yield Suspect(
                    "YaRN amplitude",
                    _with(wiring, rope={**rope, "attention_factor": value}),
                    {f"{self._for_layers}{section}.attention_factor": value},
                )

    def _embedding(self, wiring: Wiring) -> Iterator[Suspect]:
        draft = wiring.draft
        usual = {1.0, math.sqrt(draft.hidden_size), *self.target_scales}
        for scale in sorted(usual - {draft.embedding_scale or self.table_scale}):
            edits = self._set(["input_embedding_scale"], scale, self._for_layers)
            changed = _with(wiring, embedding_scale=scale)
            yield Suspect("embedding scale", changed, edits)

    def _features(self, wiring: Wiring) -> Iterator[Suspect]:
        taps = wiring.draft.tapped_layers
        lists = self._find([*TAP_KEYS, "aux_hidden_state_layer_ids"])
        for shift in (-1, 1):
            moved = tuple(tap + shift for tap in taps)
            if moved[0] >= 0 and moved[-1] <= self.target_depth:
                edits = {key: [n + shift for n in ids] for key, ids in lists.items()}
                changed = _with(wiring, tapped_layers=moved)
                yield Suspect("tapped layers", changed, edits)
        if taps[-1] == self.target_depth:
            normed = not wiring.draft.last_tap_is_normed
            yield Suspect(
                "last feature's norm",
                _with(wiring, last_tap_is_normed=normed),
                self._set(["last_feature_normed"], normed, self._for_layers),
            )

    def _block(self, wiring: Wiring) -> Iterator[Suspect]:
        first, layers = not wiring.sample_from_anchor, wiring.draft.layers
        yield Suspect(
            "anchor layout",
            replace(wiring, sample_from_anchor=first),
            self._set(["sample_from_anchor"], first),
        )
        for causal in (False, True):
            if self._for_layers:  # That format has only two-way full layers.
                masks = [LayerMask(m.window, causal and bool(m.window)) for m in layers]
                edits = {"sliding_window_non_causal": not causal}
            else:
                masks = [LayerMask(m.window, causal) for m in layers]
                edits = self._set(["is_causal", "causal"], causal)
            if tuple(masks) != layers:
                yield Suspect("causality", _with(wiring, layers=tuple(masks)), edits)

    def _mask(self, wiring: Wiring) -> Iterator[Suspect]:
        name, draft = "mask embedding", wiring.draft
        if self.stray_mask is not None and self.stray_mask.numel() == draft.hidden_size:
            yield Suspect(
                name,
                replace(wiring, mask_embedding=self.stray_mask.flatten()),
                action=f"Save the draft's tensor 'mask_embedding' as {MASK_FILE} in "
                "its folder, with torch.save.",
            )
        if wiring.mask_embedding is not None:
            action = f"Move {MASK_FILE} out of the draft's folder."
            yield Suspect(name, replace(wiring, mask_embedding=None), action=action)
            return
        for token in self.special_tokens:
            if token != draft.mask_token_id and token < draft.vocab_size:
                changed = _with(wiring, mask_token_id=token)
                yield Suspect(name, changed, self._set(MASK_KEYS, token))

    @property
    def _layers(self) -> Mapping[str, Any]:
        return self.saved.get(LAYERS, self.saved)

    @property
    def _for_layers(self) -> str:
        return f"{LAYERS}." if LAYERS in self.saved else ""

    def _set(self, names: Sequence[str], value: Any, home: str = "") -> dict[str, Any]:
        """Wherever the config has the key, so that no other copy overrides it."""
        return dict.fromkeys(self._find(names) or [home + names[0]], value)

    def _find(self, names: Sequence[str]) -> dict[str, Any]:
        values = config_values(self.saved)
        return {path + key: value for path, key, value in values if key in names}


def _with(wiring: Wiring, **changes: Any) -> Wiring:
    return replace(wiring, draft=replace(wiring.draft, **changes))
