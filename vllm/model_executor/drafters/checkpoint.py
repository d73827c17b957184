"""A draft checkpoint's tensors: which there must be, and in what shapes."""

import io
import pickle
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from vllm.config import ModelConfig
from vllm.model_executor.drafters.bigram import BigramKind
from vllm.model_executor.drafters.description import DraftDescription
from vllm.model_executor.layers.quantization import QuantizationConfig
from vllm.model_executor.model_loader.weight_utils import (
    filter_files_not_needed_for_inference,
    get_safetensors_files_in_index,
)
from vllm.transformers_utils.repo_utils import get_hf_file_bytes

MASK_FILE = "mask_embedding.pt"
ALIASES = {
    "midlayer.": "layers.0.",
    "encoder.fc.": "fc.",
    "encoder.output_norm_enc.": "hidden_norm.",
}
# Trainers leave these, and no server reads them.
UNUSED = re.compile(r"^(t2d|mask_embedding|verifier_.*)$|rotary_emb\.")
# A quantized checkpoint stores these under names and shapes of its scheme's choosing.
QUANTIZABLE = re.compile(
    r"(fc|lm_head|layers\..*(_proj|_projection|\.attn)|markov_head\.markov_w2)\.\w+"
)
BYTE_DTYPES = ("F8_E4M3", "U8", "I8")
SCALE = re.compile(r"\.(?!input)\w*scale\w*$")
PACKED_WEIGHT = re.compile(r"\.(weight_packed|qweight)$")


def tensor_shapes(draft: DraftDescription) -> dict[str, tuple[int, ...]]:
    """Every tensor that the checkpoint may hold, by its public name."""
    hidden, inner = draft.hidden_size, draft.intermediate_size
    queries = draft.num_heads * draft.head_dim
    keys = draft.num_kv_heads * draft.head_dim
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
    if conv := draft.convolution:
        for name in ("attention_conv", "mlp_conv"):
            taps = 2 * conv.taps * conv.groups
            layer[f"{name}.base_kernel"] = (2, conv.taps, hidden)
            layer[f"{name}.kernel_projection.weight"] = (taps, hidden)
    return {
        **_head_shapes(draft),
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


def _head_shapes(draft: DraftDescription) -> dict[str, tuple[int, ...]]:
    hidden, shapes = draft.hidden_size, dict[str, tuple[int, ...]]()

    def linear(name: str, outputs: int, inputs: int) -> None:
        shapes[f"{name}.weight"], shapes[f"{name}.bias"] = (outputs, inputs), (outputs,)

    if draft.confidence_inputs:
        linear("confidence_head.proj", 1, draft.confidence_inputs)
    if draft.bigram is None:
        return shapes
    kind, rank = draft.bigram.kind, draft.bigram.rank
    if kind == BigramKind.SELECTOR:
        return {
            "candidate_selector.predecessor_codebook": (draft.vocab_size, rank),
            "candidate_selector.successor_codebook": (draft.vocab_size, rank),
            "candidate_selector.hidden_projection.weight": (rank, hidden),
        }
    shapes["markov_head.markov_w1.weight"] = (draft.vocab_size, rank)
    shapes["markov_head.markov_w2.weight"] = (draft.head_vocab_size, rank)
    if kind == BigramKind.GATED:
        linear("markov_head.gate_proj", rank, hidden + rank)
    if kind == BigramKind.RNN:
        linear("markov_head.joint_proj", 3 * rank, 2 * rank + hidden)
    return shapes


def read_tensors(
    weights: Iterable[tuple[str, torch.Tensor]], draft: DraftDescription
) -> Iterable[tuple[str, torch.Tensor]]:
    """Yield tensors under their public names. Raise on one that does not belong."""
    shapes = tensor_shapes(draft)
    if draft.is_quantized:
        weights = QuantizationConfig.get_checkpoint_weight_mapper().apply(weights)
        weights = QuantizationConfig.get_cache_scale_mapper().apply(weights)
    for name, tensor in weights:
        switched_off = (
            name.startswith("confidence_head.") and not draft.confidence_inputs
        )
        if switched_off or UNUSED.search(name):
            continue
        for alias, prefix in ALIASES.items():
            if name.startswith(alias):
                name = prefix + name.removeprefix(alias)
        # As the `dflash` package saves them.
        name = name.replace("_codebook.weight", "_codebook")
        if draft.is_quantized and QUANTIZABLE.fullmatch(name):
            yield name, tensor  # Its layer checks it.
            continue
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
    if not (draft.needs_d2t or (draft.reduces_vocabulary and "d2t" in names)):
        optional |= {"d2t"} if draft.has_own_head else {"d2t", "lm_head.weight"}
    if draft.hidden_size != draft.target_hidden_size:
        optional &= {"d2t"}
    names = {PACKED_WEIGHT.sub(".weight", name) for name in names}
    refuse_missing(tensor_shapes(draft).keys() - names - optional)


def refuse_missing(names: Iterable[str]) -> None:
    if missing := sorted(names):
        raise ValueError(f"The draft's checkpoint lacks {', '.join(missing)}.")


def check_offsets(d2t: torch.Tensor, draft: DraftDescription) -> None:
    """Raise unless a reduced head's rows stand for different tokens that exist."""
    ids = d2t + torch.arange(len(d2t), device=d2t.device)
    if ids.min() < 0 or ids.max() >= draft.vocab_size or len(ids.unique()) < len(ids):
        raise ValueError(
            "The draft's tensor 'd2t' must hold offsets that take its rows to "
            f"different tokens below {draft.vocab_size}."
        )


def safetensors_files(folder: Path) -> list[str]:
    """List the files that the folder's index names, or else all that it holds."""
    try:
        listed = get_safetensors_files_in_index(str(folder), SAFE_WEIGHTS_INDEX_NAME)
    except (ValueError, KeyError) as error:
        raise _damaged(folder / SAFE_WEIGHTS_INDEX_NAME, error) from error
    return sorted(listed or map(str, folder.glob("*.safetensors")))


def _damaged(path: Path | str, cause: object) -> ValueError:
    return ValueError(f"The draft's {path} is cut short or damaged: {cause}")


def _check_pickles(folder: Path) -> None:
    """Only their outer format is checked, since the loader reads their tensors."""
    found = [*folder.glob("*.bin")] or [*folder.glob("*.pt")]
    files = [str(path) for path in sorted(found) if path.name != MASK_FILE]
    if not (files := filter_files_not_needed_for_inference(files)):
        raise ValueError(
            f"The draft's folder {folder} has no weights: model.safetensors is missing."
        )
    for path in files:
        with open(path, "rb") as file:
            if file.read(1) != pickle.PROTO and not zipfile.is_zipfile(file):
                raise _damaged(path, "it is not a file that torch.save wrote.")


def check_folder(folder: Path, draft: DraftDescription) -> None:
    """Find in the files' headers what loading them would refuse."""
    if not folder.is_dir():  # It is a name on the hub, and is checked as it loads.
        return
    if not (files := safetensors_files(folder)):
        return _check_pickles(folder)
    outlines, in_bytes = [], []
    for path in files:
        try:
            with safe_open(path, "pt") as file:
                headers = {name: file.get_slice(name) for name in file.offset_keys()}
                shapes = {name: each.get_shape() for name, each in headers.items()}
                in_bytes += [n for n in shapes if headers[n].get_dtype() in BYTE_DTYPES]
                if draft.reduces_vocabulary and "d2t" in shapes:
                    check_offsets(file.get_tensor("d2t"), draft)
        except FileNotFoundError as error:
            raise ValueError(f"The draft's {path} is missing.") from error
        except SafetensorError as error:
            raise _damaged(path, error) from error
        if not shapes and len(files) == 1:
            raise _damaged(path, "it holds no tensors.")
        outlines += [(n, torch.empty(s, device="meta")) for n, s in shapes.items()]
    check_complete({name for name, _ in read_tensors(outlines, draft)}, draft)
    if draft.is_quantized:
        _check_scaled(in_bytes, [name for name, _ in outlines])


def _check_scaled(in_bytes: list[str], names: list[str]) -> None:
    """Each weight of a byte or less needs a scale. Which ones, its layer knows."""
    scaled = {name.rpartition(".")[0] for name in names if SCALE.search(name)}
    modules = {name.rpartition(".")[0] for name in in_bytes if QUANTIZABLE.match(name)}
    refuse_missing(f"the scale of {module}" for module in modules - scaled)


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
