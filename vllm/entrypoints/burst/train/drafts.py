"""The draft that a run trains: the user's, the user's with a new head, or a new one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from random import Random

import torch
from speculators import Eagle3SpeculatorConfig
from transformers import Qwen3Config

from vllm.config import ModelConfig, SpeculativeConfig
from vllm.config.burst.options import DRAFT_CHAINS
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.burst import engines
from vllm.entrypoints.burst.doctor.examination import IGNORED, refusal
from vllm.entrypoints.burst.doctor.replay import Wiring
from vllm.entrypoints.burst.train import METHODS, draft_files, new_configs
from vllm.entrypoints.burst.train.block_learner import BlockLearner, learned_shapes
from vllm.entrypoints.burst.train.eagle_learner import (
    FROZEN,
    EagleLearner,
    build_model,
)
from vllm.entrypoints.burst.train.features import Tables, Taps
from vllm.entrypoints.burst.train.job import Job
from vllm.entrypoints.burst.train.learner import Learner
from vllm.entrypoints.burst.train.new_configs import Json
from vllm.entrypoints.burst.train.reply_log import ReplyLog
from vllm.model_executor.drafters import checkpoint
from vllm.model_executor.drafters.description import (
    DraftDescription,
    UnsupportedDraft,
    drafter_of,
    restore_dropped_keys,
    trained_block_size,
)
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import (
    get_eagle3_aux_layers_from_config,
)

Tensors = Mapping[str, torch.Tensor]


class Draft(ABC):
    method: str
    config: Json  # The trained draft's config.json.
    original: Path | None
    original_method: str | None
    depth: int  # The K that the draft is trained and measured with.
    taps: Taps
    num_parameters: int
    # A rough count of the bytes that a backward pass needs for each anchor.
    anchor_bytes: int

    @abstractmethod
    def learner(self, trained: Tensors, tables: Tables, replies: ReplyLog) -> Learner:
        """`trained` has what an interrupted run had saved, or is empty."""

    @staticmethod
    def public_name(name: str) -> str:
        for alias, prefix in checkpoint.ALIASES.items():
            if name.startswith(alias):
                name = prefix + name.removeprefix(alias)
        return name.replace("_codebook.weight", "_codebook")

    def original_tensors(self) -> dict[str, torch.Tensor]:
        saved = draft_files.read_weights(self.original) if self.original else {}
        return {self.public_name(name): tensor for name, tensor in saved.items()}

    def write(self, folder: Path, trained: Tensors) -> None:
        draft_files.write_trained(
            folder, self.config, trained, self.original, self.public_name
        )


class BlockDraft(Draft):
    def __init__(self, method: str, arguments: EngineArgs, original: Path | None):
        self.method, self.original, self.original_method = method, original, None
        target = engines.with_speculation(arguments, None).create_model_config()
        if original is None:
            self.config, block_size = new_configs.dflash_config(target), None
            self.wiring = Wiring(self._describe(), False, None)
        else:
            self.config = draft_files.read_config(original)
            self.original_method = drafter_of(self.config)
            self.wiring, block_size = self._read(arguments, original)
        if method != (self.original_method or "dflash"):
            self._add_head()
        draft = self.wiring.draft
        self.depth = block_size or new_configs.BLOCK_SIZE
        self.depth -= not self.wiring.sample_from_anchor
        reads_output = draft.tapped_layers[-1] == target.get_total_num_hidden_layers()
        self.taps = Taps(draft.tapped_layers, draft.last_tap_is_normed and reads_output)
        self.num_parameters = sum(map(math.prod, learned_shapes(draft).values()))
        layer = (100 if draft.convolution else 40) * draft.hidden_size
        layer += 8 * draft.intermediate_size
        row = len(draft.layers) * layer + 8 * draft.head_vocab_size
        self.anchor_bytes = (self.depth + 1) * row

    def learner(self, trained: Tensors, tables: Tables, replies: ReplyLog) -> Learner:
        tensors = {**self.original_tensors(), **trained}
        return BlockLearner(self.wiring, self.depth, tensors, tables)

    def _describe(self) -> DraftDescription:
        return DraftDescription.parse(Qwen3Config.from_dict(self.config))

    def _read(self, arguments: EngineArgs, folder: Path) -> tuple[Wiring, int | None]:
        assert self.original_method is not None
        spec = _check_with_engine(arguments, self.original_method, folder)
        source = spec.draft_model_config
        restore_dropped_keys(source)
        try:
            draft = DraftDescription.parse(source.hf_config)
        except UnsupportedDraft as error:
            raise ValueError(f"train cannot tune {error}.") from error
        from_anchor = getattr(spec.speculator_config, "sample_from_anchor", False)
        mask = checkpoint.read_mask_embedding(source, draft)
        return Wiring(draft, from_anchor, mask), trained_block_size(source)

    def _add_head(self) -> None:
        is_z_labs = "dflash_config" in self.config and "hidden_size" in self.config
        if self.original_method not in (None, "dflash") or not is_z_labs:
            raise ValueError(
                f"--method {self.method} can only add its head to a DFlash draft in "
                "z-lab's format. Leave --method out to tune this draft as it is."
            )
        draft, from_anchor = self.wiring.draft, self.wiring.sample_from_anchor
        self.config = new_configs.with_head(self.config, self.method, from_anchor)
        self.config["last_feature_normed"] = draft.last_tap_is_normed
        self.wiring = replace(self.wiring, draft=self._describe())


class EagleDraft(Draft):
    def __init__(self, arguments: EngineArgs, original: Path | None):
        self.method, self.original, self.depth = (
            "eagle3",
            original,
            new_configs.EAGLE_DEPTH,
        )
        self.original_method = self.method if original else None
        target = engines.with_speculation(arguments, None).create_model_config()
        taps = new_configs.eagle3_taps(target)
        if original is None:
            self.config = new_configs.eagle3_config(target)
        else:
            self.config = draft_files.read_config(original)
            spec = _check_with_engine(arguments, self.method, original)
            taps = sorted(get_eagle3_aux_layers_from_config(spec) or taps)
        self.taps = Taps(tuple(taps))
        # The authors' own format has the layer's config at its top level.
        layer = self.config.get("transformer_layer_config", self.config)
        flags = ("norm_before_fc", "fc_norm", "norm_output")
        self.model_config = Eagle3SpeculatorConfig(
            transformer_layer_config={"model_type": "llama"} | layer,
            draft_vocab_size=self.config.get("draft_vocab_size") or layer["vocab_size"],
            eagle_aux_hidden_state_layer_ids=taps,
            norm_before_residual=self.config.get(
                "norm_before_residual", layer is not self.config
            ),
            **{flag: self.config.get(flag, False) for flag in flags},
        )
        with torch.device("meta"):
            outline = build_model(self.model_config).state_dict()
        shapes = {name: x.shape for name, x in outline.items() if name not in FROZEN}
        if original:
            self._check_fits(target, shapes)
        self.num_parameters = sum(map(math.prod, shapes.values()))
        row = 60 * layer["hidden_size"] + 8 * layer["intermediate_size"]
        # The prompt's rows run too.
        self.anchor_bytes = (
            2 * self.depth * (row + 8 * self.model_config.draft_vocab_size)
        )

    def learner(self, trained: Tensors, tables: Tables, replies: ReplyLog) -> Learner:
        tensors = {**self.original_tensors(), **trained}
        if not tensors:  # A new draft's head has the replies' most frequent tokens.
            counts = torch.zeros(len(tables.head))
            for reply in replies.shuffled(Random(0)):
                counts.index_put_((torch.tensor(reply.tokens),), torch.ones(()), True)
            ranked = counts.argsort(descending=True, stable=True)
            kept = ranked[: self.model_config.draft_vocab_size].sort().values
            tensors = {"d2t": kept - torch.arange(len(kept))}
        return EagleLearner(self.model_config, self.depth, tensors, tables)

    def write(self, folder: Path, trained: Tensors) -> None:
        if self.original is None:
            [proposal] = self.config["speculators_config"]["proposal_methods"]
            proposal["speculative_tokens"] = self.depth
        super().write(folder, trained)

    def _check_fits(
        self, target: ModelConfig, shapes: Mapping[str, torch.Size]
    ) -> None:
        layer = self.model_config.transformer_layer_config
        sizes = {
            "hidden_size": (layer.hidden_size, target.get_hidden_size()),
            "vocab_size": (layer.vocab_size, target.get_vocab_size()),
        }
        for name, (own, wanted) in sizes.items():
            if own != wanted:
                raise ValueError(
                    f"The draft's {name} is {own}, but the target's is {wanted}. "
                    "Use a draft that was trained for this target."
                )
        if self.taps.layers[-1] > (depth := target.get_total_num_hidden_layers()):
            raise ValueError(
                f"The draft reads layers {[*self.taps.layers]}, but the target has "
                f"only {depth}."
            )
        saved = {
            n: x.shape for n, x in self.original_tensors().items() if n not in FROZEN
        }
        if odd := sorted(name for name, _ in saved.items() ^ shapes.items()):
            raise ValueError(
                f"The draft's tensor {odd[0]!r} does not match its config."
            )


def open_draft(job: Job, arguments: EngineArgs) -> Draft:
    """Refuse a draft that cannot be tuned for this target, before any engine starts."""
    given, folder, method = engines.speculation_of(arguments), None, job.method
    if {"model", "method"} & given.keys():
        raise ValueError(
            "Name the draft with --draft and its method with --method, and not in the "
            "speculative config."
        )
    if job.draft:
        revision = given.get("revision")
        folder = draft_files.fetch_draft(job.draft, revision, arguments.download_dir)
        own_method = _method_of(job.draft, draft_files.read_config(folder))
        method = method or own_method
        if method != own_method and "eagle3" in (method, own_method):
            raise ValueError(f"--method is {method}, but --draft is {own_method}.")
    if method == "eagle3":
        draft: Draft = EagleDraft(arguments, folder)
    else:
        draft = BlockDraft(method or "dflash", arguments, folder)
    asked = given.get("num_speculative_tokens", draft.depth)
    draft.depth = asked if method == "eagle3" else min(asked, draft.depth)
    return draft


def speculative_config(method: str, folder: Path, depth: int) -> Json:
    """To vLLM, DFlash2 is "dflash" too."""
    method = "dflash" if method == "dflash2" else method
    return {"method": method, "model": str(folder), "num_speculative_tokens": depth}


def as_chains(arguments: EngineArgs, spec: Json) -> EngineArgs:
    """The user's engine, with each step verifying the draft's own chain."""
    given = engines.speculation_of(arguments)
    spec = {key: value for key, value in given.items() if key not in IGNORED} | spec
    spec["speculator_options"] = (spec.get("speculator_options") or {}) | DRAFT_CHAINS
    return engines.with_speculation(arguments, spec)


def _method_of(name: str, config: Json) -> str:
    # The authors of EAGLE-3 save it as a plain Llama with a `draft_vocab_size`.
    is_eagle = "eagle3" in str(config.get("architectures")).lower()
    unnamed = "eagle3" if is_eagle or "draft_vocab_size" in config else None
    method = drafter_of(config) or config.get("speculators_model_type", unnamed)
    if method not in METHODS:
        raise ValueError(
            f"--draft {name} is no DFlash, DFlash2, DSpark or EAGLE-3 draft: its "
            f"architectures are {config.get('architectures')}."
        )
    if "quantization_config" in config:
        raise ValueError(f"--draft {name} is quantized. Tune its 16-bit original.")
    return str(method)


def _check_with_engine(
    arguments: EngineArgs, method: str, folder: Path
) -> SpeculativeConfig:
    try:
        spec = speculative_config(method, folder, 1)
        config = as_chains(arguments, spec).create_engine_config()
    except ValueError as error:
        raise ValueError(refusal(error).finding) from error
    assert config.speculative_config is not None
    return config.speculative_config
