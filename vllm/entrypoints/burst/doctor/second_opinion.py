"""What the reference makes of a draft: as it was saved, and with faults undone."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, cast

from vllm.config import VllmConfig
from vllm.config.burst.methods import BurstDFlashConfig
from vllm.entrypoints.burst.acceptance import Acceptance
from vllm.entrypoints.burst.doctor.diagnosis import FIXED, REFERENCE, is_useful
from vllm.entrypoints.burst.doctor.recording import Lent, Recording
from vllm.entrypoints.burst.doctor.replay import Replay, Wiring, read_draft
from vllm.entrypoints.burst.doctor.search import find_faults
from vllm.entrypoints.burst.doctor.suspects import Suspect, Suspects
from vllm.entrypoints.burst.engines import draft_depth
from vllm.model_executor.drafters import checkpoint
from vllm.model_executor.drafters.description import restore_dropped_keys
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

MAX_MASK_TOKENS = 40


def wiring_of(config: VllmConfig) -> Wiring:
    """Raises for a draft that the reference does not cover."""
    spec = config.speculative_config
    assert spec is not None
    method, source = spec.speculator_config, spec.draft_model_config
    restore_dropped_keys(source)
    if not isinstance(method, BurstDFlashConfig) or not (
        draft := method.describe(spec)
    ):
        raise ValueError("it covers only DFlash, DFlash2 and standalone DSpark.")
    if draft.is_quantized:
        raise ValueError("it does not read quantized checkpoints.")
    embedding = checkpoint.read_mask_embedding(source, draft)
    return Wiring(draft, method.sample_from_anchor, embedding)


class SecondOpinion:
    def __init__(
        self,
        config: VllmConfig,
        recordings: Mapping[str, Sequence[Recording]],
        lent: Lent,
    ):
        assert config.speculative_config is not None
        source = config.speculative_config.draft_model_config
        target = config.model_config
        self.wiring, self.recordings = wiring_of(config), recordings
        saved = read_draft(source, config.load_config.download_dir)
        own = dict(checkpoint.read_tensors(saved.items(), self.wiring.draft))
        self.replay = Replay(own, lent, draft_depth(config))
        text = target.hf_text_config
        self.suspects = Suspects(
            get_hf_file_to_dict("config.json", source.model, source.revision),
            target.get_total_num_hidden_layers(),
            getattr(text, "rope_parameters", None) or {},
            _mask_tokens(cast(Any, cached_tokenizer_from_config(target))),
            self.replay.table_scale,
            (lent.embedding_scale, getattr(text, "embedding_multiplier", 1.0)),
            saved.get("mask_embedding"),
        )

    def give(self) -> tuple[list[Suspect], dict[str, dict[str, Acceptance]]]:
        """The faults found, and the acceptance on each set of prompts."""
        results = {s: {REFERENCE: a} for s, a in self._measure(self.wiring).items()}
        recordings = [*chain(*self.recordings.values())]
        faults = find_faults(self.replay, self.suspects, self.wiring, recordings)
        fixed = self._measure(faults[-1].wiring) if faults else {}
        # Some change or other will make a useless draft a little less useless.
        if not any(map(is_useful, fixed.values())):
            return [], results
        return faults, {name: results[name] | {FIXED: fixed[name]} for name in results}

    def _measure(self, wiring: Wiring) -> dict[str, Acceptance]:
        """Steps as the engine takes them, each from where the last one ended."""
        measured = {}
        for name, recordings in self.recordings.items():
            steps = []
            for recording in recordings:
                accepted, anchor = self.replay.accepted(wiring, recording), 0
                while anchor < len(accepted):
                    steps.append(accepted[anchor])
                    anchor += steps[-1] + 1
            measured[name] = Acceptance.of_steps(steps, self.replay.depth)
        return measured


def _mask_tokens(tokenizer: Any) -> list[int]:
    """Trainers take a special token, or the first id that the tokenizer leaves free."""
    if tokenizer is None:
        return []
    added = tokenizer.get_added_vocab()
    likely = sorted(added, key=lambda token: "mask" not in token.lower())
    return [len(tokenizer), *(added[token] for token in likely[:MAX_MASK_TOKENS])]
