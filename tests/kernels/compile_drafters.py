"""Launches the kernels that collect candidates for drafters other than blocks."""

import torch

from tests.kernels import test_beams, test_retrieval
from tests.kernels.test_guides import no_guides
from tests.kernels.test_tree import (
    empty_stats,
    path_inputs,
    plan_inputs,
    plan_penalties,
)
from vllm.v1.worker.gpu.spec_decode.burst.drafting.next_beams import (
    lay_out_beams_triton,
)
from vllm.v1.worker.gpu.spec_decode.burst.planning.beams import extend_beams_triton
from vllm.v1.worker.gpu.spec_decode.burst.planning.grow import grow_trees_triton
from vllm.v1.worker.gpu.spec_decode.burst.tree.moves import Movable, move_triton

CPU = torch.device("cpu")


def compile_beams():
    source = test_beams.make_source(CPU)
    for count, dtype in (1, torch.float32), (4, torch.float32), (4, torch.bfloat16):
        scored = test_beams.make_pass(0, count, dtype, CPU)
        extend_beams_triton(scored, source.noise, source.beams, count)
    for has_features in True, False:
        lay_out_beams_triton(source.beams, *test_beams.layout_inputs(has_features, CPU))
    inputs = source.beams, *plan_inputs(0, 4, 15, 63, CPU)[1:], empty_stats(CPU)
    grow_trees_triton(*inputs, plan_penalties(CPU), no_guides(CPU))


def compile_drafter_kernels():
    compile_beams()
    rows, _, _, paths = path_inputs(0, CPU)  # A draft's tokens move, one to a row.
    move_triton(
        Movable.of_rows(rows.input_ids[:, None]), rows.query_starts, None, paths
    )
    texts = test_retrieval.random_texts(CPU)
    test_retrieval.make_corpus(texts, test_retrieval.ADDERS[0])
    replies, table = (
        test_retrieval.make_corpus(texts),
        test_retrieval.make_table(device=CPU),
    )
    test_retrieval.FINDERS[0](texts, replies, test_retrieval.ANY_LENGTH, 1300)
    test_retrieval.LEARNERS[0](test_retrieval.make_rows(0, torch.bfloat16, CPU), table)
    for shared, nodes in (replies, 63), (None, 4):
        test_retrieval.GROWERS[0](
            *test_retrieval.grow_inputs(texts, shared, table, nodes)
        )
