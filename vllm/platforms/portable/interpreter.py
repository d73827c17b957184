"""Makes vLLM's kernels usable, and bearably quick, in Triton's interpreter."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from ml_dtypes import bfloat16
from triton import next_power_of_2
from triton.runtime import Autotuner, JITFunction, interpreter

from vllm.model_executor.layers import utils as layer_utils
from vllm.third_party.flash_linear_attention.ops import fused_recurrent
from vllm.triton_utils import tl, tldevice
from vllm.triton_utils.dispatcher import register_kernels
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.sample.ops import topk_topp_sampler

# Each has the grid (rows, blocks of the vocabulary), and leaves a result a block.
BLOCKED_KERNELS = (
    "vllm.v1.worker.gpu.sample.gumbel._gumbel_sample_kernel",
    "vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils._resample_kernel",
    "vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils._compute_local_logits_stats_kernel",
)
# Each has a program a row, which loops over blocks of the vocabulary.
LOOPED_KERNELS = (
    "vllm.v1.worker.gpu.sample.logprob._topk_log_softmax_kernel",
    "vllm.v1.worker.gpu.sample.logprob._ranks_kernel",
    "vllm.v1.worker.gpu.sample.min_p._min_p_kernel",
)
CONV_PREFILL = (
    "vllm.model_executor.layers.mamba.ops.causal_conv1d._causal_conv1d_fwd_kernel"
)
NEUTRAL_RESULTS = {
    "local_max_ptr": -torch.inf,
    "local_sumexp_ptr": 0,
    "local_argmax_ptr": 0,
}


class WholeRows:
    """Runs a kernel with one block a row, since operations cost, and not their size."""

    def __init__(self, kernel: Any):
        self.blocked, self.arg_names = kernel, kernel.arg_names

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        def launch(*args: Any, **named: Any) -> None:
            named.update(zip(self.arg_names, args, strict=False))
            for suffix, neutral in NEUTRAL_RESULTS.items():
                for name in named:
                    if name.endswith(suffix):
                        named[name].fill_(neutral)
            named["BLOCK_SIZE"] = next_power_of_2(named["vocab_size"])
            self.blocked[grid[0], 1](**named)

        return launch


class GridFirst:
    """Runs a kernel whose grid function writes to the arguments that it is shown."""

    def __init__(self, kernel: Any):
        self.inner, self.arg_names = kernel, kernel.arg_names

    def __getitem__(self, grid: Callable[[Any], Any]) -> Callable[..., None]:
        def launch(*args: Any, **named: Any) -> None:
            named.update(zip(self.arg_names, args, strict=False))
            self.inner[grid(named.copy())](**named)

        return launch


def onednn_gemm(
    layer: torch.nn.Module,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """For a few rows in fp32, oneDNN can take half the time of PyTorch's default."""
    if x.dtype == torch.float32 and x.numel():
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return torch.nn.functional.linear(x, weight, bias)


@cache
def prepare_triton() -> None:
    # Triton swaps its language for the interpreter's at every launch and helper call.
    # Nothing is compiled in this process, so once for each module is enough.
    patch, patched = interpreter._patch_lang, set()

    def patch_once(fn: Callable[..., Any]) -> Any:
        if fn.__module__ not in patched:
            patched.add(fn.__module__)
            patch(fn)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once

    # It computes an overflow check for every integer sum, and then ignores it.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # It builds its table of NumPy's types anew for every operation.
    # In that table bf16 is an integer, so its arithmetic would be that of its bits.
    look_up, types = interpreter._get_np_dtype, {"bf16": np.dtype(bfloat16)}

    def numpy_type(dtype: Any) -> Any:
        if (name := dtype.scalar.name) not in types:
            types[name] = look_up(dtype)
        return types[name]

    interpreter._get_np_dtype = numpy_type
    # NumPy rounds to bf16 as a GPU does, where the interpreter's own cast truncates.
    handle = interpreter.TensorHandle
    builder.cast_impl = lambda x, to: handle(x.data.astype(numpy_type(to)), to.scalar)
    builder.get_bf16 = lambda value: handle(np.array([value], bfloat16), tl.bfloat16)

    # If Triton was imported before vLLM, its own helpers are not interpreted ones.
    interpreted = cache(interpreter.InterpretedFunction)
    JITFunction.__call__ = lambda self, *args, **named: interpreted(self.fn)(
        *args, **named
    )


@cache
def install() -> None:
    prepare_triton()
    overrides: dict[str, Any] = {
        name: WholeRows(resolve_obj_by_qualname(name))
        for name in (*BLOCKED_KERNELS, *LOOPED_KERNELS)
    }
    overrides[CONV_PREFILL] = GridFirst(resolve_obj_by_qualname(CONV_PREFILL))
    register_kernels(overrides)
    # Mamba2's prefill tunes its kernels by a GPU's clock. Any tiling will do here.
    Autotuner._bench = lambda *args, **named: [0.0]
    # This name was bound to the compiler's function as its module was imported.
    fused_recurrent.exp = lambda value: tl.exp(value)
    # The interpreter has no libdevice, and stock's resampling calls this from it.
    tldevice.log1p = lambda x: tl.log(x.to(tl.float64) + 1).to(x.dtype)
    # vLLM's top-k kernel does not run interpreted, but it has a PyTorch path.
    topk_topp_sampler.HAS_TRITON = False
    if torch.backends.mkldnn.is_available():
        layer_utils.default_unquantized_gemm = onednn_gemm
