"""The CUDA graphs that steps with trees get, from the base's own sizes and dispatch."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tests.support import DEVICE
from tests.support.engines import dflash
from vllm.config import CUDAGraphMode
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.plugins.burst import graphs
from vllm.plugins.burst.trees import SHORT_PREFILL
from vllm.v1.worker.gpu import cudagraph_utils
from vllm.v1.worker.gpu.spec_decode.burst.budget import Menu

FULL, PIECEWISE = CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE


@pytest.fixture
def build(target, draft, monkeypatch):
    monkeypatch.setattr(cudagraph_utils, "get_pp_group", Mock())
    monkeypatch.setattr(type(current_platform), "get_global_graph_pool", Mock())
    monkeypatch.setattr(
        type(current_platform), "support_static_graph_mode", lambda _: True
    )

    def build(**compilation):
        spec = dflash(draft, 7, speculator_options={"verify_budget": "auto"})
        config = EngineArgs(
            target,
            speculative_config=spec,
            max_num_seqs=128,
            max_num_batched_tokens=8192,
            compilation_config=compilation,
        ).create_engine_config()
        mode = CUDAGraphMode.FULL_AND_PIECEWISE
        config.compilation_config.cudagraph_mode = mode
        widths = config.get_decode_cudagraph_query_lens(config.uniform_decode_query_len)
        manager = cudagraph_utils.CudaGraphManager(config, DEVICE, mode, widths)
        graphs.extend(manager, menu := Menu.of(config, True))
        manager._graphs_captured = True
        return SimpleNamespace(config=config, manager=manager, menu=menu)

    return build


def test_every_choice_has_a_graph_of_its_size(build):
    engine = build()
    for requests in range(1, 129):
        _, rows, widths, _ = engine.menu.choices(requests)
        for total, width in zip(rows[1:].tolist(), widths[1:].tolist(), strict=True):
            graph = engine.manager.dispatch(requests, total, None, 0, width + 1)
            assert graph.cg_mode == FULL
            assert graph.num_tokens == total or total == requests * 63
    assert total == 1024


@pytest.mark.parametrize("prefill", [30, 200, 1000])
def test_a_short_prefill_shares_a_graph_with_no_padding(build, prefill):
    engine = build()
    *exact, most = engine.menu.rows_beside(prefill, 16).tolist()
    assert len(exact) >= 3 and min(exact) > 16 and max(exact) < most
    for rows in exact:
        graph = engine.manager.dispatch(17, prefill + rows, None, 0, max(prefill, 63))
        assert (graph.cg_mode, graph.num_tokens) == (FULL, prefill + rows)


def test_other_steps_find_only_graphs_that_are_captured(build):
    manager = build().manager
    pieces = manager._capture_descs[PIECEWISE]
    assert len(pieces) < 16
    for rows in range(1, 513):
        graph = manager.dispatch(1, rows, None, 0, None)
        assert graph in pieces and rows <= graph.num_tokens < rows + 64
    long = SHORT_PREFILL + 1
    assert manager.dispatch(1, long, None, 0, long).cg_mode == CUDAGraphMode.NONE


@pytest.mark.parametrize(
    ("sizes", "most"),
    [
        ({}, 2048),
        ({"max_cudagraph_capture_size": 256}, 256),
        ({"cudagraph_capture_sizes": [8, 40]}, 40),
    ],
)
def test_the_users_sizes_are_kept(build, sizes, most):
    engine = build(**sizes)
    largest = engine.manager._capture_descs[FULL][0].num_tokens
    assert largest == graphs.most_tree_rows(engine.config) == most
