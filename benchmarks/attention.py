"""Times one layer's tree attention at long context, against FlashAttention 3.

That attends from a causal chain of as many rows, and is called as vLLM calls it in a
CUDA graph. The schedules are not timed, since an engine makes one for all layers.
"""

import argparse
from itertools import product

import torch

from benchmarks.kernel_timing import cosine
from benchmarks.report import Report
from benchmarks.verify import Clock
from vllm.model_executor.kernels.burst import card_of
from vllm.v1.attention.backends.burst import split_kv
from vllm.v1.attention.backends.burst.tree import (
    Launch,
    Paged,
    Softmax,
    Trees,
    tree_attention,
)
from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

# Query heads, KV heads and their size, in Qwen3-8B and Qwen3.8-27B.
HEADS = (32, 8, 128), (24, 4, 256)
BATCHES, CONTEXTS, ROWS = (1, 8), (8 << 10, 32 << 10, 128 << 10), (8, 16, 32)
PAGE, MAX_NODES, MAX_REQUESTS, SCALE = 16, 63, 128, 0.1
# vLLM's default of `flash_attn_max_num_splits_for_cuda_graph`.
FLASH_SPLITS = 32
# A graph runs this many layers, each on pages of its own where memory allows, so that
# none finds its keys in the L2 cache.
LAYERS = 8


def random_cache(kv_heads, dim):
    pages = max(BATCHES) * (max(CONTEXTS) + MAX_NODES + PAGE) // PAGE
    shape = pages, PAGE, kv_heads, 2 * dim
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


class Step:
    """`rows` has a number for each request."""

    def __init__(self, cache, heads, rows, context):
        counts = torch.tensor([0, *rows], dtype=torch.int32, device="cuda")
        self.starts, self.lengths = counts.cumsum(0).int(), counts[1:] + context
        self.max_rows, self.max_length = max(rows), max(rows) + context
        self.cache, self.dim = cache, cache.shape[3] // 2
        self.query = cache.new_empty(sum(rows), heads, self.dim).normal_()
        self.out = torch.empty_like(self.query)
        shape = LAYERS, len(rows), -(-self.max_length // (16 * PAGE)) * 16
        pages = torch.randperm(len(cache), dtype=torch.int32, device="cuda")
        self.tables = pages.repeat(LAYERS + 1)[: torch.Size(shape).numel()].view(shape)

    def flash(self):
        _, heads, dim = self.query.shape
        common = dict(cu_seqlens_q=self.starts, causal=True, num_splits=FLASH_SPLITS)
        common |= dict(max_seqlen_q=self.max_rows, max_seqlen_k=self.max_length)
        schedule = get_scheduler_metadata(
            len(self.lengths),
            num_heads_q=heads,
            num_heads_kv=self.cache.shape[2],
            headdim=dim,
            cache_seqlens=self.lengths,
            page_size=PAGE,
            **common,
        )
        common |= dict(seqused_k=self.lengths, softmax_scale=SCALE, out=self.out)
        common |= dict(scheduler_metadata=schedule, fa_version=3)
        inputs = self.query, *self.cache.split(dim, 3)
        return lambda table: flash_attn_varlen_func(
            *inputs, block_table=table, **common
        )

    def ours(self):
        """The trees are chains, so that the results compare. They cost the same."""
        device, kv_heads = self.out.device, self.cache.shape[2]
        tiling = split_kv.choose_tiling(self.dim, self.out.itemsize, card_of(device))
        group = self.query.shape[1] // kv_heads
        shape = split_kv.Geometry(kv_heads, group, self.dim, None, tiling)
        splits = split_kv.SplitKVSchedule.allocate(shape, MAX_REQUESTS, device)
        launch = Launch(shape, splits, self.max_rows)
        split_kv.schedule_splits(
            self.starts, self.lengths, self.max_rows, shape, splits.table
        )
        nodes = torch.arange(MAX_NODES, dtype=torch.int32, device=device)[None]
        slots = torch.where(self.starts.diff() <= MAX_NODES, 0, -1).int()
        trees = Trees(nodes - 1, nodes, (2 << nodes.long()) - 1, slots)
        rest = self.starts, self.lengths, *torch.ones(3, 1, device=device)
        torch.cuda.synchronize()  # The kernel reads all this before it waits.

        def attend(table):
            paged = Paged(self.cache.transpose(1, 2), table, *rest)
            tree_attention(self.query, paged, trees, Softmax(SCALE), self.out, launch)

        return attend

    def capture(self, attend):
        """Give a graph of all layers, and the last one's output."""
        attend(self.tables[0])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for table in self.tables:
                attend(table)
        self.out.zero_()
        graph.replay()
        return graph, self.out.clone()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9:
        parser.error("FlashAttention 3 needs a Hopper GPU.")
    report, clock = Report("attention"), Clock(9)
    bandwidth = clock.bytes_per_microsecond()
    for heads, kv_heads, dim in HEADS:
        cache = random_cache(kv_heads, dim)
        for batch, context, rows in product(BATCHES, CONTEXTS, ROWS):
            step, times, outputs = Step(cache, heads, [rows] * batch, context), [], []
            for attend in step.flash(), step.ours():
                graph, output = step.capture(attend)
                times.append(clock.time(graph.replay)[0] / LAYERS)
                outputs.append(output)
            assert cosine(*outputs) > 0.9999
            case = (
                f"heads {heads}/{kv_heads} of {dim}, {batch} x {context}, {rows} rows"
            )
            floor = batch * context * cache[0, 0].nbytes / bandwidth
            report.add(case, *times, "us", floor=floor)


if __name__ == "__main__":
    main()
