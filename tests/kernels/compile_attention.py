"""Launches the kernels that run a target's layers on a tree, with one card's tiles."""

import torch

from tests.kernels import test_recurrent
from tests.kernels.test_latent_attention import latent_inputs
from tests.kernels.test_tree_attention import attention_inputs, softmax_of
from vllm.model_executor.kernels.burst.activations import FP8
from vllm.v1.attention.backends.burst import latent, split_kv
from vllm.v1.attention.backends.burst.recurrent.prefill import prefill_triton
from vllm.v1.attention.backends.burst.tree import Launch, tree_attention_triton
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers.launcher import decode_geometry

CPU, BF16 = torch.device("cpu"), torch.bfloat16


def compile_attention(card, has_fp8):
    for dims, dtype, cache, window, has_extras in [
        ((128, 128), BF16, FP8 if has_fp8 else torch.uint8, None, False),
        ((128, 128), BF16, BF16, None, False),
        ((256, 256), BF16, BF16, 9, False),
        ((192, 128), BF16, BF16, 128, True),
        ((64, 64), torch.float32, torch.float32, None, False),
    ]:
        query, paged, trees = attention_inputs(dims[0], dtype, cache, CPU, dims[1])
        tiling = split_kv.choose_tiling(dims[0], dtype.itemsize, card)
        shape = split_kv.Geometry(2, 3, dims[1], window, tiling)
        launch = Launch(shape, split_kv.SplitKVSchedule.allocate(shape, 256, CPU), 63)
        softmax = softmax_of(has_extras, has_extras, CPU)
        out = query.new_empty(*query.shape[:2], dims[1])
        tree_attention_triton(query, paged, trees, softmax, out, launch)
        if dims == (256, 256):
            beams = trees._replace(first_node=trees.slots[0])
            tree_attention_triton(query, paged, beams, softmax, out, launch)
        if cache.itemsize == 1 or window == 9:
            launch = launch._replace(shape=decode_geometry(shape))
            tree_attention_triton(query, paged, trees, softmax, out, launch)
    split_kv.schedule_splits_triton(*paged[2:4], 63, shape, launch.splits.table)


def compile_latent_attention(card, has_fp8):
    """These are DeepSeek-V3's sizes."""
    shape = latent.latent_geometry(16, 512, card)
    splits = split_kv.SplitKVSchedule.allocate(shape, 256, CPU)
    for dtypes in [(BF16, BF16), *[(BF16, FP8), (FP8, FP8)] * has_fp8]:
        inputs = latent_inputs(16, (512, 64), *dtypes, CPU)
        out = torch.empty(inputs[0].latent.shape, dtype=BF16)
        latent.latent_attention_triton(*inputs, 0.1, out, shape, splits)
    beams = inputs[2]._replace(first_node=inputs[2].slots[0])
    latent.latent_attention_triton(*inputs[:2], beams, 0.1, out, shape, splits)


def compile_recurrent_layers():
    for heads, rows in (test_recurrent.QWEN, 63), (test_recurrent.NEMOTRON, 32):
        step = test_recurrent.make_step(heads, BF16, [(rows, 9, 0, 1)], CPU, 1)
        test_recurrent.run(test_recurrent.TRITON, step)
        test_recurrent.run_prefills(prefill_triton, heads, BF16, device=CPU)


def compile_layer_kernels(card, has_fp8):
    compile_attention(card, has_fp8)
    compile_latent_attention(card, has_fp8)
    compile_recurrent_layers()
