"""`enforce_eager` in the speculative config makes the draft eager, and only it."""

from types import SimpleNamespace

import pytest

from tests.support import tiny
from tests.support.drafts import SYNTHETIC, check, staggered
from tests.support.engines import dflash, engine
from tests.support.oracle import Oracle
from vllm.config import CUDAGraphMode
from vllm.plugins.burst.embedded_dspark import EmbeddedDSparkSpeculator
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.worker.gpu.spec_decode.burst import mtp, speculator


@pytest.mark.parametrize("eager", [None, False, True])
@pytest.mark.parametrize(
    "kind",
    [
        speculator.BlockSpeculator,
        EmbeddedDSparkSpeculator,
        mtp.BurstMTPSpeculator,
        mtp.BurstMultiModuleMTPSpeculator,
    ],
)
def test_the_mode_that_a_speculator_asks_for(kind, eager, monkeypatch):
    modes = []

    def note(*args, **named):
        modes.extend(arg for arg in args if isinstance(arg, CUDAGraphMode))

    monkeypatch.setattr(speculator, "DFlashCudaGraphManager", note)
    if kind is not speculator.BlockSpeculator:
        monkeypatch.setattr(kind.__bases__[-1], "init_cudagraph_manager", note)
    bare = object.__new__(kind)
    vars(bare).update(
        dict.fromkeys(["vllm_config", "device", "num_query_per_req", "max_num_reqs"]),
        speculative_config=SimpleNamespace(enforce_eager=eager),
        attn_cg_support=SimpleNamespace(min_cg_support=AttentionCGSupport.ALWAYS),
    )
    bare.init_cudagraph_manager(CUDAGraphMode.FULL_DECODE_ONLY)
    assert modes == [CUDAGraphMode.NONE if eager else CUDAGraphMode.FULL_DECODE_ONLY]


@pytest.mark.gpu
def test_the_target_keeps_its_graphs(target, draft):
    spec, prompts = dflash(draft, enforce_eager=True, **SYNTHETIC), tiny.prompts(5, 9)
    with engine(target, spec, skip_tokenizer_init=True) as llm:
        _, drafts = check(
            llm, Oracle(target, draft), lambda: staggered(llm, prompts), eager=False
        )
        [graphs] = llm.collective_rpc(lambda w: w.model_runner.cudagraph_manager.graphs)
    assert graphs and all(draft.logits is not None for draft in drafts)
