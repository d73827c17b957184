"""Builds a drafter beside its target, and lends it the embedding and head."""

import copy
from typing import cast

import torch
from torch import nn

from vllm.compilation.backends import set_model_tag
from vllm.config import SpeculativeConfig, VllmConfig, replace
from vllm.model_executor.drafters.description import (
    DRAFT_ARCHITECTURES,
    DraftDescription,
)
from vllm.model_executor.drafters.dflash import DFlashDrafter
from vllm.model_executor.drafters.head import is_unquantized
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.direct import reloads_directly
from vllm.model_executor.model_loader.utils import get_draft_load_config
from vllm.v1.worker.gpu.spec_decode.dflash.config import DFlashSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.dflash.utils import with_draft_dtype
from vllm.v1.worker.gpu.spec_decode.eagle.utils import (
    get_target_lm_head,
    maybe_share_target_embed,
    share_target_lm_head,
)

OUR_ARCHITECTURES = {
    "dflash": "BurstDFlashModel",
    "dflash2": "BurstDFlash2Model",
    "dspark": "BurstDSparkModel",
}


def load_drafter(
    target: nn.Module, config: VllmConfig, draft: DraftDescription
) -> DFlashDrafter:
    spec = config.speculative_config
    assert spec is not None
    # The draft chooses its own attention backend: the target's may be causal only.
    attention = replace(
        config.attention_config,
        backend=spec.attention_backend,
        use_non_causal=draft.has_non_causal_layer,
    )
    config = replace(
        spec.apply_draft_overrides(config),
        attention_config=attention,
        load_config=get_draft_load_config(config),
    )
    source = copy.copy(spec.draft_model_config)
    source.hf_config = copy.copy(source.hf_config)
    # The drafter reads the checkpoint's own architecture from the speculative config.
    kind = DRAFT_ARCHITECTURES[source.architecture]
    source.hf_config.architectures = [OUR_ARCHITECTURES[kind]]
    source.dtype = _draft_dtype(spec)
    with set_model_tag("burst_draft"):
        drafter = get_model(
            vllm_config=with_draft_dtype(config, source.dtype), model_config=source
        )
    assert isinstance(drafter, DFlashDrafter)

    text = target
    if get_text_model := getattr(target, "get_language_model", None):
        text = get_text_model()
    _lend_embedding(drafter, getattr(text, "model", text))
    head = get_target_lm_head(target, text)
    can_share = not (draft.has_own_head or draft.needs_d2t)
    if share_target_lm_head(drafter, head, None, can_share) is not None:
        drafter.borrowed.add("lm_head")
        drafter.head_input_dtype = cast(torch.dtype, config.model_config.dtype)
        for processor in (drafter.logits_processor, drafter.shortlister):
            processor.head_dtype = config.model_config.head_dtype
    if not (reloads_directly(target) and is_unquantized(drafter.lm_head)):
        # vLLM's direct reload would refuse what such a target lends. Without this
        # record of the checkpoint's layout, it reloads the draft layer by layer.
        vars(drafter).pop("_ckpt_param_names", None)
    return drafter


def _draft_dtype(spec: SpeculativeConfig) -> torch.dtype:
    """vLLM keeps a bf16 DFlash in bf16 beside an fp16 target, and we a DSpark too.

    The engine's config is left alone, since stock's DSpark has no casts for that.
    """
    if spec.use_dspark():
        spec = copy.copy(spec)
        spec.draft_model_config = copy.copy(spec.draft_model_config)
        DFlashSpeculatorConfig.resolve_draft_dtype(spec)
    return cast(torch.dtype, spec.draft_model_config.dtype)


def _lend_embedding(drafter: DFlashDrafter, decoder: nn.Module) -> None:
    backbone, own = drafter.model, drafter.model.embed_tokens
    maybe_share_target_embed(drafter, backbone, decoder)
    if backbone.embed_tokens is own:
        return
    drafter.borrowed.add("embed_tokens")
    # Under vLLM's Transformers backend, the embedding applies its scale itself.
    applied = float(getattr(backbone.embed_tokens, "embed_scale", 1))
    if drafter.draft.embedding_scale or drafter.has_own_embed_tokens:
        backbone.embedding_scale /= applied
    elif applied == 1:
        backbone.embedding_scale = outer_embedding_scale(decoder)


def outer_embedding_scale(decoder: nn.Module) -> float:
    """The factor that transformers applies inside `embed_tokens`, and vLLM after it.

    Trainers skip Granite's multiplier and Muse Glimmer's norm, so neither counts.
    """
    return float(
        getattr(decoder, "normalizer", None)  # Gemma
        or getattr(decoder, "embed_scale", None)  # Ricursive
        or getattr(getattr(decoder, "config", None), "scale_emb", 1)  # MiniCPM
    )
