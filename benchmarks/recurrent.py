"""Times a gated delta net's whole layer op at Qwen3.8-27B's heads, against stock's.

That is the convolution, the recurrence and the gated norm, and on our side the commit
too. Stock verifies a chain of 8 with the faster of its fused op and its replay. All 48
layers run in one CUDA graph, so no state is still in the L2 cache when it is read.
"""

import argparse
from functools import partial
from itertools import count

import torch

from benchmarks.report import Report
from benchmarks.verify import Clock
from vllm import _custom_ops
from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_update
from vllm.model_executor.layers.mamba.ops.gdn_replayssm import gdn_replayssm_verify
from vllm.third_party.flash_linear_attention.ops.layernorm_guard import layer_norm_fwd
from vllm.v1.attention.backends.burst.recurrent import Heads, Record, Requests, States
from vllm.v1.attention.backends.burst.recurrent.commit import (
    Accepted,
    AllStates,
    commit,
)
from vllm.v1.attention.backends.burst.recurrent.conv import tree_conv
from vllm.v1.attention.backends.burst.recurrent.scan import Gates, tree_scan
from vllm.v1.attention.backends.burst.tree import Trees

HEADS, LAYERS, SIZE = Heads(48, 16, 128, 128, is_delta_net=True), 48, 128
CHAIN, ACCEPTED, MAX_NODES, MAX_REQUESTS, BLOCK = 8, 4, 63, 128, 1024
# Stock's replay keeps this many tokens by default. It is timed with no flush.
HISTORY = 16
# The requests, and the rows of each one's tree.
CASES = (1, 16), (1, 32), (1, 63), (8, 16), (32, 8)

ints = partial(torch.tensor, dtype=torch.int32, device="cuda")
floats = partial(torch.randn, device="cuda")
halves = partial(floats, dtype=torch.bfloat16)


class Layers:
    """Holds what every side has. A request's state is in the block after its number."""

    def __init__(self, num_reqs, rows, taps):
        total, heads = num_reqs * rows, HEADS.num_heads
        self.starts = ints(range(0, total + 1, rows))
        self.blocks = ints(range(1, num_reqs + 1))
        projected = halves(LAYERS, total, HEADS.channels + heads * SIZE)
        self.x, self.z = projected.split([HEADS.channels, heads * SIZE], 2)
        self.b, self.a = halves(total, 2 * heads).chunk(2, 1)
        self.weights = 0.3 * halves(LAYERS, HEADS.channels, 4)
        self.log_decays, self.bias, self.norm = (
            floats(heads),
            floats(heads),
            halves(SIZE),
        )
        self.windows = halves(LAYERS, num_reqs + 1, taps, HEADS.channels)
        self.out = halves(total, heads, SIZE)

    def new_states(self, num_blocks):
        return floats(LAYERS, num_blocks + 1, HEADS.num_heads, SIZE, SIZE)

    def gated_norm(self, layer):
        out, weight = self.out.flatten(1), self.norm.expand(HEADS.num_heads, SIZE)
        options = dict(z=self.z[layer], out=out, group_size=SIZE, is_rms_norm=True)
        layer_norm_fwd(out, weight, None, 1e-6, **options)

    def chain_conv(self, layer, accepted, **options):
        return causal_conv1d_update(
            self.x[layer],
            self.windows[layer].mT,
            self.weights[layer],
            activation="silu",
            conv_state_indices=self.blocks,
            num_accepted_tokens=accepted,
            query_start_loc=self.starts,
            max_query_len=CHAIN,
            **options,
        )


def fused_step(num_reqs):
    each, accepted = Layers(num_reqs, CHAIN, CHAIN + 2), ints([ACCEPTED] * num_reqs)
    states = each.new_states(num_reqs * CHAIN)
    blocks = ints(range(1, num_reqs * CHAIN + 1)).view(num_reqs, CHAIN)

    def step():
        for layer in range(LAYERS):
            _custom_ops.fused_gdn_decode_post_conv_mtp(
                each.chain_conv(layer, accepted, enable_pdl=True),
                *(each.a, each.b, each.log_decays, each.bias),
                *(blocks, each.starts, accepted, states[layer]),
                *(each.z[layer].view_as(each.out), each.norm, each.out),
                enable_pdl=True,
            )

    return step


def replay_step(num_reqs):
    each, accepted = Layers(num_reqs, CHAIN, CHAIN + 2), ints([ACCEPTED] * num_reqs)
    states, ring = each.new_states(num_reqs), HISTORY + CHAIN
    shapes = (HEADS.num_heads, ring, SIZE), (HEADS.num_key_heads, ring, SIZE)
    rings = [0 * floats(LAYERS, num_reqs + 1, *s) for s in (*shapes, shapes[0][:2])]
    trackers = ints([0] * (num_reqs + 1)), ints([ACCEPTED] * (num_reqs + 1))

    def step():
        for layer in range(LAYERS):
            gdn_replayssm_verify(
                each.chain_conv(layer, accepted),
                *(each.a, each.b, each.log_decays, each.bias, states[layer]),
                *(field[layer] for field in rings),
                *(*trackers, each.blocks, each.starts, each.out),
                max_query_len=CHAIN,
                logical_window=HISTORY,
                scale=SIZE**-0.5,
            )
            each.gated_norm(layer)

    return step


def deep_trees():
    """Each has a chain of the draft's depth, and further nodes all along it."""
    parents = [
        0,
        *range(CHAIN - 1),
        *(n % (CHAIN - 1) for n in range(CHAIN, MAX_NODES)),
    ]
    depths, ancestors = [0], [1]
    for node, parent in zip(count(1), parents[1:]):
        depths.append(depths[parent] + 1)
        ancestors.append(ancestors[parent] | 1 << node)
    fields = ints(parents), ints(depths), ints(ancestors, dtype=torch.int64)
    return Trees(
        *(x.repeat(MAX_REQUESTS, 1) for x in fields), ints(range(MAX_REQUESTS))
    )


def tree_step(num_reqs, rows):
    each, trees = Layers(num_reqs, rows, 3), deep_trees()
    pages = zip(each.windows, each.new_states(num_reqs), strict=True)
    states = AllStates([States(*p, each.blocks[:, None], BLOCK) for p in pages])
    record = Record.allocate(LAYERS, num_reqs * rows, HEADS, each.out)
    requests = Requests(each.starts, ints([BLOCK // 2] * num_reqs))
    paths = ints(range(MAX_NODES)).repeat(num_reqs, 1)
    accepted = Accepted(trees.slots, paths, ints([rows - ACCEPTED] * num_reqs))
    gates = Gates(each.a, each.bias, each.log_decays, each.b)

    def step():
        for layer in range(LAYERS):
            common = states.layers[layer], requests, trees, record.of_layer(layer)
            tree_conv(each.x[layer], each.weights[layer], None, *common)
            tree_scan(HEADS, gates, *common, each.out)
            each.gated_norm(layer)
        commit(HEADS, states, requests, accepted, record)

    return step


def microseconds_a_layer(clock, step):
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return clock.time(graph.replay)[0] / LAYERS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("This needs a GPU.")
    report, time = Report("recurrent"), partial(microseconds_a_layer, Clock(20))
    for num_reqs, rows in CASES:
        fused, replay = time(fused_step(num_reqs)), time(replay_step(num_reqs))
        case = f"batch {num_reqs}, trees of {rows} against chains of {CHAIN}"
        ours = time(tree_step(num_reqs, rows))
        report.add(case, min(fused, replay), ours, "us", fused=fused, replay=replay)


if __name__ == "__main__":
    main()
