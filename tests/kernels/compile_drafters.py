"""Launches the kernels that collect candidates for drafters other than blocks."""

import torch

from tests.kernels import test_retrieval, test_runners_up
from tests.kernels.test_tree import path_inputs
from vllm.v1.worker.gpu.spec_decode.burst.planning import runners_up
from vllm.v1.worker.gpu.spec_decode.burst.tree.moves import Movable, move_triton

CPU = torch.device("cpu")


def compile_drafter_kernels():
    source = test_runners_up.make_source(torch.zeros(3, 9, dtype=torch.int64), CPU)
    for dtype in torch.float32, torch.bfloat16:
        scored = test_runners_up.make_pass(0, dtype, CPU)
        runners_up.extend_chain_triton(scored, source.noise, source.candidates)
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
