"""Compiles every kernel for each architecture in argv, with no GPU, and prints them.

It needs a process of its own, where Triton's interpreter is off.
"""

import re
import sys
from itertools import product

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from tests.kernels import test_block_gemm, test_processors
from tests.kernels.compile_attention import compile_layer_kernels
from tests.kernels.compile_drafters import compile_drafter_kernels
from tests.kernels.compile_moe import compile_moe_kernels
from tests.kernels.test_block_layout import make_inputs
from tests.kernels.test_cache_write import write_inputs
from tests.kernels.test_children import KINDS, block_inputs
from tests.kernels.test_guides import no_guides
from tests.kernels.test_lookup import lookup_inputs
from tests.kernels.test_next_pass import pass_inputs
from tests.kernels.test_select_path import path_inputs_of
from tests.kernels.test_tree import (
    allot_inputs,
    empty_emission,
    empty_stats,
    path_inputs,
    plan_inputs,
    plan_penalties,
)
from tests.kernels.test_tree_attention import attention_inputs
from vllm.model_executor.drafters.bigram import BigramKind
from vllm.model_executor.kernels.burst import Card, activations, overlap
from vllm.model_executor.kernels.burst.activations import FP8, Scaled
from vllm.model_executor.kernels.burst.block_conv import block_conv_triton
from vllm.model_executor.kernels.burst.block_gemm import block_gemm_triton
from vllm.model_executor.kernels.burst.cache_write import (
    cache_write_triton,
    norm_rope_triton,
)
from vllm.model_executor.kernels.burst.head import Sketch
from vllm.model_executor.kernels.burst.head import kernels as head
from vllm.model_executor.kernels.burst.scaled_gemm import scaled_gemm_triton
from vllm.v1.worker.gpu.spec_decode.burst.drafting.layout import lay_out_triton
from vllm.v1.worker.gpu.spec_decode.burst.drafting.next_pass import advance_triton
from vllm.v1.worker.gpu.spec_decode.burst.drafting.proposals import ProposalCache
from vllm.v1.worker.gpu.spec_decode.burst.drafting.recent_context import (
    Bound,
    drop_pages_triton,
)
from vllm.v1.worker.gpu.spec_decode.burst.drafting.select_path.kernel import select_path
from vllm.v1.worker.gpu.spec_decode.burst.planning.allot import allot_triton
from vllm.v1.worker.gpu.spec_decode.burst.planning.children import score_children_triton
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow.kernel import grow_trees_triton
from vllm.v1.worker.gpu.spec_decode.burst.planning.lookup.kernels import look_up
from vllm.v1.worker.gpu.spec_decode.burst.tree.moves import Movable, move_triton
from vllm.v1.worker.gpu.spec_decode.burst.tree.paths import (
    assign_positions_triton,
    find_accepted_paths_triton,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify import VerifyConfig
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels import launch
from vllm.v1.worker.gpu.spec_decode.burst.verify.processors.bad_words import (
    mask_bad_words_triton,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify.processors.penalties import (
    penalize_rows_triton,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify.processors.thinking import (
    Thinking,
    end_thinking_triton,
)

CPU, VOCAB = torch.device("cpu"), 151_936
# sm_80 is held to the limit of sm_86, which runs the same kernels.
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
# ptxas can turn a short branch around a reduction into guarded instructions, and then
# overwrite the guard. The result is garbage, so such a branch must be a `tl.where`.
GUARDED_REDUCTION = re.compile(r"@!?P\d+ +REDUX")
PATHS = [
    (BigramKind.SELECTOR, 16, True),
    (BigramKind.VANILLA, 512, False),
    (BigramKind.GATED, 100, False),
    (BigramKind.RNN, 512, False),
]


class NoDevice:
    architecture = None

    def get_current_device(self):
        return self.architecture  # Triton keeps each device's kernels apart.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


def compile_only(kernel, grid):
    def run(*args, **named):
        compiled = kernel.run(*args, grid=grid, warmup=True, **named)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SHARED_BYTES[NoDevice.architecture], kernel
        if "redux.sync" in compiled.asm["ptx"]:
            assert not GUARDED_REDUCTION.search(compiled.asm["sass"]), kernel
        print("compiled", NoDevice.architecture, kernel.fn.__name__)

    return run


def main():
    driver.set_active(NoDevice())
    JITFunction.__getitem__ = compile_only
    overlap.can_overlap = lambda device: NoDevice.architecture >= 90
    for NoDevice.architecture in map(int, sys.argv[1:]):
        compile_ampere_kernels() if NoDevice.architecture == 80 else compile_kernels()
        compile_tree_kernels()


def compile_ampere_kernels():
    """These cards have no FP8, so drafts are in int8, and an FP8 cache is bytes."""
    cache, zero = ProposalCache(1, 7, False, CPU), torch.zeros(1, dtype=torch.int64)
    for sampled_drafts in (False, True):
        launch.warm_up(VerifyConfig(7), VOCAB, torch.bfloat16, sampled_drafts, CPU)
    x = torch.zeros(128, 1024, dtype=torch.bfloat16)
    launch.sample_drafts(x[:7], zero, zero, *cache.draws)
    inputs = path_inputs_of(BigramKind.SELECTOR, 1, 7, 16, 256, x.dtype, True, CPU)
    select_path(*inputs[:3], cache.draws, inputs[3])
    block_conv_triton(x, x[:2], x[:, :128], 8)
    norm_rope_triton(*write_inputs(1, 4, 128, x.dtype, x.dtype, CPU)[:2], 3)
    for stored in x.dtype, torch.uint8:
        cache_write_triton(*write_inputs(2, 0, 128, x.dtype, stored, CPU), 1.0, None)
    activations.add_norm_triton(x[None], x, x[0], 1e-6, x.dtype)
    activations.quantize_triton(x, x.dtype, True)
    for rows in (1, 64, 128):
        compile_int8_gemm(rows, 128, gated=rows == 64)
        found = head.candidates(x[:rows], Sketch.of(x), x, 1)
    head.keep_best(*found, 1)
    compile_int8_gemm(512, 128, gated=False)
    compile_moe_kernels()


def compile_int8_gemm(rows, outputs, gated):
    x = torch.empty(rows, 1024, dtype=torch.bfloat16)
    weight = Scaled(x.new_empty(outputs, 1024, dtype=torch.int8), torch.ones(outputs))
    scaled_gemm_triton(Scaled(x), weight, None, x.dtype, False, gated)


def compile_kernels():
    plain, unusual = VerifyConfig(7), VerifyConfig(15, True, True, torch.ones(15))
    for rule, sampled_drafts in product((plain, unusual), (False, True)):
        launch.warm_up(rule, VOCAB, torch.bfloat16, sampled_drafts, CPU)
    # With this many drafts a reduction over them takes exactly one warp.
    launch.warm_up(VerifyConfig(20), 4100, torch.float32, False, CPU)
    cache, zero = ProposalCache(1, 7, False, CPU), torch.zeros(1, dtype=torch.int64)
    logits = torch.zeros(7, VOCAB, dtype=torch.bfloat16)
    launch.sample_drafts(logits, zero, zero, cache.settings, cache.proposals, False)
    launch.sample_drafts(logits[:1], zero, zero, *cache.draws, zero[0])
    names = torch.zeros(7, 128, dtype=torch.int64)
    launch.sample_drafts(names.float(), zero, zero, *cache.draws, None, names)
    for kind, size, fp64 in PATHS:
        inputs = path_inputs_of(kind, 1, 7, size, 256, torch.bfloat16, kind % 2, CPU)
        for draws in (None, cache.draws._replace(fp64=fp64)):
            select_path(*inputs[:3], draws, inputs[3])
    rows = torch.zeros(8, 5120, dtype=torch.bfloat16)
    block_conv_triton(rows, rows[:2], rows[:, :640], 8)
    lay_out_triton(*make_inputs([(3, 8, 1)], 8, device=CPU))
    norm_rope_triton(*write_inputs(1, 32, 128, rows.dtype, FP8, CPU)[:2], 3)
    compile_draft_kernels()


def compile_draft_kernels():
    x = torch.zeros(128, 1024, dtype=torch.bfloat16)
    activations.add_norm_triton(x[None], x, x[0], 1e-6, FP8)
    inputs = activations.quantize_triton(x, FP8, False)
    for rows in (1, 64, 128):
        some = Scaled(inputs.values[:rows], inputs.scales)
        scaled_gemm_triton(some, inputs, None, x.dtype, rows == 1, rows > 1)
    scaled_gemm_triton(Scaled(x), Scaled.of(x, torch.int8), x[0], x.dtype, False)
    for outputs, packed in (128, False), (32_768, True):
        operands = test_block_gemm.operands(1, outputs, 128, packed, CPU, x.dtype)
        block_gemm_triton(*operands[:3])
    sketch = Sketch.of(x)
    for rows in (1, 64, 128):
        found = head.candidates(x[:rows], sketch, x, 1)
    head.keep_best(*found, 1)
    cache_write_triton(*write_inputs(2, 0, 128, x.dtype, FP8, CPU), 1.0, None)
    table = torch.zeros(1, 8, dtype=torch.int32)
    drop_pages_triton([(table, 16)], table[0, :1], Bound(4096, 16))
    look_up(*lookup_inputs([[1, 2, 1]], [[2] * 7], 15, CPU), 3, VOCAB, table[0].long())
    advance_triton(*pass_inputs(CPU))
    compile_moe_kernels()


def compile_bigram_trees():
    public = product(KINDS, [256], [torch.bfloat16])
    for kind, rank, dtype in [*public, (BigramKind.GATED, 8, torch.float32)]:
        block, found, _ = block_inputs(kind, 1, 7, 32, rank, dtype, kind % 2, CPU)
        score_children_triton(block, found)
    inputs = plan_inputs(0, 7, 15, 63, CPU, True)
    grow_trees_triton(*inputs, empty_stats(CPU), plan_penalties(CPU), no_guides(CPU))


def compile_processors():
    history = test_processors.Step(0, CPU).history
    penalties = test_processors.penalties_of([(1, 0, 0)], VOCAB, CPU)
    out = torch.zeros(1, VOCAB)
    for logits in out, out.bfloat16():
        penalize_rows_triton(logits, out, history, penalties)
    mask_bad_words_triton(out, history, test_processors.bad_words_of([[[1]]], CPU))
    for markers in test_processors.MARKERS:
        tensors = (torch.tensor(x).int() for x in ([0], [0], [0], *markers))
        end_thinking_triton(out, history, Thinking(*tensors))


def compile_tree_kernels():
    architecture = NoDevice.architecture
    compile_layer_kernels(Card(128, SHARED_BYTES[architecture]), architecture > 80)
    _, paged, _ = attention_inputs(64, torch.bfloat16, torch.bfloat16, CPU)
    penalties = plan_penalties(CPU)
    inputs = plan_inputs(0, 7, 15, 63, CPU)
    grow_trees_triton(*inputs, empty_stats(CPU), penalties, no_guides(CPU))
    compile_drafter_kernels()
    compile_bigram_trees()
    compile_processors()
    inputs = allot_inputs(torch.zeros(2, 9), torch.ones(2), CPU)
    allot_triton(inputs, 1, paged.query_starts, paged.query_starts)
    rows, drawn, trees, paths = path_inputs(0, CPU)
    assign_positions_triton(rows, trees)
    for emission in (None, empty_emission(rows)):
        find_accepted_paths_triton(rows, drawn, trees, paths, rows.positions, emission)
    move_triton(Movable([paged.cache] * 2), rows.query_starts, rows.positions, paths)


if __name__ == "__main__":
    main()
