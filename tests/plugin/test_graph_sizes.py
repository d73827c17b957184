"""The CUDA graphs that steps with trees get, from vLLM's own sizes and dispatch."""

import json
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tests.support import DEVICE, run
from tests.support.engines import dflash
from vllm.config import CUDAGraphMode
from vllm.config.burst.plan import get_plan
from vllm.config.compilation import CUDAGraphCaptureDefaults
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.burst.explain.cards import CARDS
from vllm.model_executor.drafters.layers import PLAIN_BACKENDS
from vllm.models.deepseek_v4.compressor import CompressorMetadataBuilder
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.triton_attn import TritonAttentionMetadataBuilder
from vllm.v1.spec_decode.burst.step_sizes import StepSizes
from vllm.v1.worker.gpu import cudagraph_utils
from vllm.v1.worker.gpu.spec_decode.burst import graphs
from vllm.v1.worker.gpu.spec_decode.burst.drafting.attention import BlocksBuilder
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers.attention import MAX_PREFILL_ROWS
from vllm.v1.worker.gpu.spec_decode.burst.tree.layers.latent import LATENT_BACKENDS

FULL, PIECEWISE = CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE


@pytest.fixture
def build(target, draft, monkeypatch):
    monkeypatch.setattr(cudagraph_utils, "get_pp_group", Mock())
    monkeypatch.setattr(type(current_platform), "get_global_graph_pool", Mock())
    monkeypatch.setattr(
        type(current_platform), "support_static_graph_mode", lambda _: True
    )

    def build(max_num_seqs=128, has_trees=True, joins=False, **compilation):
        options = {"verify_budget": "auto", "token_trees": has_trees}
        spec = dflash(draft, 7, speculator_options=options)
        config = EngineArgs(
            target,
            speculative_config=spec,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=8192,
            compilation_config=compilation,
        ).create_engine_config()
        mode = CUDAGraphMode.FULL_AND_PIECEWISE
        config.compilation_config.cudagraph_mode = mode
        widths = config.get_decode_cudagraph_query_lens(config.uniform_decode_query_len)
        manager = cudagraph_utils.CudaGraphManager(config, DEVICE, mode, widths)
        plan = get_plan(config.speculative_config)
        if joins:
            graphs.join_piecewise(manager, plan.max_num_reqs)
        graphs.add_step_sizes(
            manager, sizes := StepSizes.of(plan, has_trees), plan.max_num_reqs
        )
        manager._graphs_captured = True
        return SimpleNamespace(config=config, manager=manager, sizes=sizes)

    return build


def test_every_choice_has_a_graph_of_its_size(build):
    engine = build()
    for requests in range(1, 129):
        rows, widths = engine.sizes.choices(requests)
        for total, width in zip(rows[1:].tolist(), widths[1:].tolist(), strict=True):
            graph = engine.manager.dispatch(requests, total, None, 0, width + 1)
            assert graph.cg_mode == FULL
            assert graph.num_tokens == total or total == requests * 63
    assert total == 1024


def test_only_backends_that_never_split_a_batch_get_whole_graphs():
    """DeepSeek-V4's backend splits a batch, although its graph support is ALWAYS."""

    def groups(*builders):
        return [
            [SimpleNamespace(metadata_builders=[object.__new__(each)])]
            for each in builders
        ]

    known = TritonAttentionMetadataBuilder, BlocksBuilder
    assert graphs.takes_any_batch(groups(*known))
    assert CompressorMetadataBuilder._cudagraph_support == AttentionCGSupport.ALWAYS
    assert not graphs.takes_any_batch(groups(*known, CompressorMetadataBuilder))
    assert not graphs.takes_any_batch(groups(type("Subclass", known[:1], {})))


def test_chains_have_graphs_as_large_as_trees_do(build):
    engine = build(256, has_trees=False)
    assert engine.manager.dispatch(256, 2048, 8, 0, 8).cg_mode == FULL
    for rows in range(65, 2049):
        graph = engine.manager.dispatch(65, rows, None, 0, None)
        assert graph.cg_mode == PIECEWISE and graph.num_tokens < 1.25 * rows
    limited = build(has_trees=False, max_prefill_cudagraph_capture_tokens=128).manager
    assert limited.dispatch(1, 129, None, 0, None).cg_mode == CUDAGraphMode.NONE


def test_chains_with_a_prefill_get_one_graph_where_the_backend_allows(build):
    manager = build(256, has_trees=False, joins=True).manager
    captured = manager._capture_descs.pop(FULL)
    # Above this size, FlashAttention chooses its splits in a way that a graph cannot.
    assert (
        captured[0].num_tokens <= manager.compilation_config.max_cudagraph_capture_size
    )
    assert not manager._capture_descs and len(set(captured)) == len(captured)
    assert captured == sorted(captured, key=lambda graph: -graph.num_tokens)
    for rows in range(65, 2049):
        graph = manager.dispatch(min(rows, 256), rows, None, 0, None)
        assert graph in captured and graph.num_tokens < 1.25 * rows
    assert manager.dispatch(32, 128, 4, 0, 4).uniform_token_count == 4
    few = build(8, has_trees=False, joins=True).manager
    limit = few.compilation_config.max_cudagraph_capture_size
    assert few._capture_descs[FULL][0].num_tokens <= limit


@pytest.mark.parametrize("prefill", [30, 200, 1000])
def test_a_short_prefill_shares_a_graph_with_no_padding(build, prefill):
    engine = build()
    *exact, most = engine.sizes.rows_beside(prefill, 16).tolist()
    assert len(exact) >= 3 and min(exact) > 16 and max(exact) < most
    for rows in exact:
        graph = engine.manager.dispatch(17, prefill + rows, None, 0, max(prefill, 63))
        assert (graph.cg_mode, graph.num_tokens) == (FULL, prefill + rows)


def test_other_steps_find_only_graphs_that_are_captured(build):
    manager = build().manager
    pieces = manager._capture_descs[PIECEWISE]
    assert len(pieces) < 18
    for rows in range(1, 513):
        graph = manager.dispatch(1, rows, None, 0, None)
        assert graph in pieces and rows <= graph.num_tokens < rows + 64
    long = MAX_PREFILL_ROWS + 1
    assert manager.dispatch(1, long, None, 0, long).cg_mode == CUDAGraphMode.NONE


@pytest.mark.parametrize(
    "compilation",
    [
        dict(
            max_prefill_cudagraph_capture_tokens=8192,
            max_decode_cudagraph_capture_requests=1024,
        ),
        dict(cudagraph_capture_sizes=[8, 40, 1000, 2000, 4096]),
    ],
    ids=["a B200's sizes", "a user's sizes"],
)
def test_large_graphs_pad_little_more_than_stocks(build, compilation):
    engine = build(1024, **compilation)
    sizes = engine.config.compilation_config.prefill_cudagraph_capture_token_sizes
    for rows in range(1, sizes[-1] + 1):
        stock = next(size for size in sizes if size >= rows)
        ours = engine.manager.dispatch(1, rows, None, 0, None).num_tokens
        assert stock <= ours < min(2 * stock, stock + 128)
    for rows in range(1025, sizes[-1] + 1):
        graph = engine.manager.dispatch(512, rows, None, 0, 63)
        assert graph.cg_mode == FULL and graph.num_tokens < 1.25 * rows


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
    assert largest == graphs.max_tree_rows(engine.config) == most


@pytest.fixture(scope="module")
def cards():
    """With this variable, vLLM does not ask NVIDIA's server for kernels."""
    command = sys.executable, "-m", "tests.support.backends"
    result = run(*command, VLLM_HAS_FLASHINFER_CUBIN="1")
    assert result.returncode == 0, result.stderr[-2000:]
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.cpu_only
def test_vllms_own_backend_takes_trees_on_each_card(cards):
    for name, (_, (major, _), _) in CARDS.items():
        card = cards[name]
        for cache, backend in card["target"].items():
            is_flashinfer = major == 10 or (major != 9 and cache == "fp8")
            assert backend == ("FLASHINFER" if is_flashinfer else "FLASH_ATTN"), name
        assert set(card["block draft"].values()) <= set(PLAIN_BACKENDS), name
        assert set(card["latent"].values()) <= set(LATENT_BACKENDS), name
    assert set(cards["B200"]["latent"].values()) == {"FLASHINFER_MLA"}


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("card", "most"), [("A100", 2048), ("RTX 5090", 2048), ("B200", 8192)]
)
def test_each_cards_own_limits(build, cards, monkeypatch, card, most):
    limits = CUDAGraphCaptureDefaults(**cards[card]["graphs"])
    platform = type(current_platform)
    monkeypatch.setattr(platform, "get_cudagraph_capture_defaults", lambda *_: limits)
    engine = build(256)
    assert engine.manager._capture_descs[FULL][0].num_tokens == most
    for requests in range(1, 257):
        plain = engine.manager.dispatch(requests, requests, 1, 0, 1)
        assert plain.cg_mode == FULL and plain.uniform_token_count == 1
        rows, widths = engine.sizes.choices(requests)
        for total, width in zip(rows[1:].tolist(), widths[1:].tolist(), strict=True):
            graph = engine.manager.dispatch(requests, total, None, 0, width + 1)
            assert graph.cg_mode == FULL and graph.num_tokens < 1.25 * total + 8
