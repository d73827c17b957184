"""A draft checkpoint's tensors: which there must be, and in what shapes."""

import io
import pickle
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from vllm.config import ModelConfig
from vllm.model_executor.drafters.description import DraftDescription
from vllm.model_executor.model_loader.weight_utils import (
    filter_duplicate_safetensors_files,
)
from vllm.transformers_utils.repo_utils import get_hf_file_bytes

MASK_FILE = "mask_embedding.pt"
ALIASES = {
    "midlayer.": "layers.0.",
    "encoder.fc.": "fc.",
    "encoder.output_norm_enc.": "hidden_norm.",
}


def tensor_shapes(draft: DraftDescription) -> dict[str, tuple[int, ...]]:
    """Every tensor that the checkpoint may hold, by its public name."""
    hidden, inner = draft.hidden_size, draft.intermediate_size
    queries, keys = (
        draft.num_heads * draft.head_dim,
        draft.num_kv_heads * draft.head_dim,
    )
    attention = {
        "q_proj": (queries, hidden),
        "k_proj": (keys, hidden),
        "v_proj": (keys, hidden),
        "o_proj": (hidden, queries),
    }
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "self_attn.q_norm.weight": (draft.head_dim,),
        "self_attn.k_norm.weight": (draft.head_dim,),
        "mlp.gate_proj.weight": (inner, hidden),
        "mlp.up_proj.weight": (inner, hidden),
        "mlp.down_proj.weight": (hidden, inner),
    }
    for name, shape in attention.items():
        layer[f"self_attn.{name}.weight"] = shape
        if draft.attention_bias:
            layer[f"self_attn.{name}.bias"] = shape[:1]
    if draft.attention_sinks:
        layer["self_attn.attention_sink_bias"] = (draft.num_heads,)
    return {
        "fc.weight": (hidden, draft.feature_size),
        "hidden_norm.weight": (hidden,),
        "norm.weight": (hidden,),
        "embed_tokens.weight": (draft.vocab_size, hidden),
        "lm_head.weight": (draft.head_vocab_size, hidden),
        "d2t": (draft.head_vocab_size,),
        **{
            f"layers.{index}.{name}": shape
            for index in range(len(draft.layers))
            for name, shape in layer.items()
        },
    }


def read_tensors(
    weights: Iterable[tuple[str, torch.Tensor]], draft: DraftDescription
) -> Iterable[tuple[str, torch.Tensor]]:
    """Yield tensors under their public names. Raise on one that does not belong."""
    shapes = tensor_shapes(draft)
    for name, tensor in weights:
        if name == "t2d" or "rotary_emb." in name:
            continue  # Only trainers read these.
        for alias, prefix in ALIASES.items():
            if name.startswith(alias):
                name = prefix + name.removeprefix(alias)
        if name not in shapes:
            raise ValueError(f"The draft's config has no place for tensor {name!r}.")
        if tensor.shape != shapes[name]:
            raise ValueError(
                f"The draft's tensor {name!r} has shape {list(tensor.shape)}, "
                f"but its config implies {list(shapes[name])}."
            )
        yield name, tensor


def check_complete(names: set[str], draft: DraftDescription) -> None:
    """Raise if a tensor is missing that the target cannot lend."""
    optional = {"embed_tokens.weight"}
    if not draft.reduces_vocabulary:
        optional |= {"d2t"} if draft.has_own_head else {"d2t", "lm_head.weight"}
    if draft.hidden_size != draft.target_hidden_size:
        optional &= {"d2t"}
    if missing := sorted(tensor_shapes(draft).keys() - names - optional):
        raise ValueError(f"The draft's checkpoint lacks {', '.join(missing)}.")


def check_folder(folder: Path, draft: DraftDescription) -> None:
    """Find in the safetensors headers what loading them would refuse."""
    files = [str(path) for path in sorted(folder.glob("*.safetensors"))]
    files = filter_duplicate_safetensors_files(
        files, str(folder), SAFE_WEIGHTS_INDEX_NAME
    )
    outlines = []
    for path in files:
        try:
            with safe_open(path, "pt") as file:
                shapes = {
                    name: file.get_slice(name).get_shape()
                    for name in file.offset_keys()
                }
        except SafetensorError as error:
            raise ValueError(
                f"The draft's {path} is cut short or damaged: {error}"
            ) from error
        outlines += [(n, torch.empty(s, device="meta")) for n, s in shapes.items()]
    if files:
        check_complete({name for name, _ in read_tensors(outlines, draft)}, draft)


def read_mask_embedding(
    source: ModelConfig, draft: DraftDescription
) -> torch.Tensor | None:
    """The optional side file that replaces the mask token's embedding."""
    data = get_hf_file_bytes(MASK_FILE, source.model, source.revision)
    if data is None:
        return None
    try:
        saved = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise ValueError(
            f"{MASK_FILE} is damaged, or holds more than tensors."
        ) from error
    fields = saved if isinstance(saved, dict) else {"embedding": saved}
    if fields.get("mask_token_id", draft.mask_token_id) != draft.mask_token_id:
        raise ValueError(
            f"{MASK_FILE} is for mask_token_id {fields['mask_token_id']}, "
            f"but the draft's config says {draft.mask_token_id}."
        )
    embedding = fields.get("embedding")
    if embedding is None or embedding.numel() != draft.hidden_size:
        raise ValueError(f"{MASK_FILE} holds no embedding of size {draft.hidden_size}.")
    return embedding.flatten()
