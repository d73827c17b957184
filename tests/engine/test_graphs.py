"""Capture and replay, through real CUDA graphs or their stand-in."""

import pytest

from tests.support import tiny
from tests.support.drafts import SYNTHETIC, check, staggered
from tests.support.engines import (
    dflash,
    engine,
    generate,
    greedy,
    mtp,
    our_mtp,
    replies,
)
from tests.support.families import MiMo
from tests.support.oracle import Oracle


@pytest.mark.parametrize("eager", [False, True])
def test_enforce_eager_keeps_only_the_draft_out_of_graphs(target, draft, eager):
    spec, prompts = dflash(draft, enforce_eager=eager, **SYNTHETIC), tiny.prompts(5, 9)
    with engine(target, spec, graphs=True, skip_tokenizer_init=True) as llm:
        llm.collective_rpc("count_replays")
        check(llm, Oracle(target, draft), lambda: staggered(llm, prompts), eager=False)
        [replays] = llm.collective_rpc("take_replays")
    assert replays["target"] > 0 and (replays["draft"] == 0) == eager


@pytest.mark.cpu_only  # These layers have no fp32 on a GPU.
@pytest.mark.parametrize("eager", [False, True])
def test_mtp_under_the_budget(tmp_path, eager):
    family, prompts = MiMo(tmp_path), tiny.prompts(5, 9)
    live = our_mtp(family)
    spec, options = mtp(enforce_eager=eager), dict(skip_tokenizer_init=True)
    with engine(family.served_folder(), spec, live, graphs=True, **options) as llm:
        llm.collective_rpc("count_replays")
        ours = replies(generate(llm, prompts, greedy(8)))
        [replays] = llm.collective_rpc("take_replays")
    assert replays["target"] > 0 and (replays["draft"] == 0) == eager
    texts = [prompt + reply for prompt, reply in zip(prompts, ours, strict=True)]
    assert texts == [family.continued(prompt, 8) for prompt in prompts]
