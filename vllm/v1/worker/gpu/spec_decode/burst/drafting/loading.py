"""Builds a drafter beside its target, and lends it the embedding and head."""

import copy

from torch import nn

from vllm.compilation.backends import set_model_tag
from vllm.config import VllmConfig, replace
from vllm.model_executor.drafters.description import (
    DFLASH2_ARCHITECTURE,
    DSPARK_ARCHITECTURE,
    DraftDescription,
)
from vllm.model_executor.drafters.dflash import DFlashDrafter
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.utils import get_draft_load_config
from vllm.v1.worker.gpu.spec_decode.eagle.utils import (
    get_target_lm_head,
    maybe_share_target_embed,
    share_target_lm_head,
)

OUR_ARCHITECTURES = {
    "DFlashDraftModel": "BurstDFlashModel",
    DFLASH2_ARCHITECTURE: "BurstDFlash2Model",
    DSPARK_ARCHITECTURE: "BurstDSparkModel",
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
    source.hf_config.architectures = [OUR_ARCHITECTURES[source.architecture]]
    with set_model_tag("burst_draft"):
        drafter = get_model(vllm_config=config, model_config=source)
    assert isinstance(drafter, DFlashDrafter)

    text = target
    if get_text_model := getattr(target, "get_language_model", None):
        text = get_text_model()
    maybe_share_target_embed(drafter, drafter.model, getattr(text, "model", text))
    share_target_lm_head(
        drafter,
        get_target_lm_head(target, text),
        quantization=None,
        can_share=not (draft.has_own_head or draft.reduces_vocabulary),
    )
    return drafter
