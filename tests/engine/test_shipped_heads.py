"""The shipped DFlash2 and DSpark drafts, on SmolLM2 in fp32.

Their gain over DFlash is too small to show in so few steps: see benchmarks/shipped.py.
"""

import pytest
from safetensors.torch import load_file

from tests.support import SMOLLM2, relative_error
from tests.support.engines import (
    EXACT,
    ON_GPU,
    OUR_DFLASH2,
    OUR_DSPARK,
    OURS,
    STOCK_DFLASH2,
    STOCK_DSPARK,
    engine,
    replies,
)
from vllm import SamplingParams
from vllm.entrypoints.burst.counters import read_acceptance
from vllm.model_executor.drafters.shipped import SHIPPED_DRAFTS, shipped_config
from vllm.v1.worker.gpu.spec_decode.burst.planning import grow, planner

pytestmark = pytest.mark.usefixtures("downloaded_smollm2")
PROMPTS = [
    "A train covers 60 miles an hour for 3 hours. How far does it go?",
    "Why do leaves change colour in the autumn?",
    "Write a short note to thank a neighbour.",
    "What is a linked list?",
]


def answer(name, expect, burst="1", options=EXACT, **settings):
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    params = SamplingParams(temperature=0, max_tokens=40)
    spec = shipped_config(name) | {"speculator_options": options}
    with engine(SMOLLM2, spec, expect, burst, dtype="float32", **settings) as llm:
        return replies(llm.chat(chats, params, use_tqdm=False)), read_acceptance(llm)


@pytest.fixture(scope="module")
def dflash():
    return answer("dflash", OURS)


@pytest.mark.parametrize(
    ("name", "ours", "stock"),
    [("dflash2", OUR_DFLASH2, STOCK_DFLASH2), ("dspark", OUR_DSPARK, STOCK_DSPARK)],
)
def test_a_head_changes_the_drafts_but_not_the_text(dflash, name, ours, stock):
    text, acceptance = answer(name, ours)
    stock_text, stocks = answer(name, stock, burst="0")
    assert text == stock_text == dflash[0]
    assert acceptance != dflash[1]
    assert acceptance.steps <= dflash[1].steps + 1  # A near-tie may cost one step.
    assert acceptance.steps == pytest.approx(stocks.steps, rel=0.02)


def test_trees_score_each_child_after_its_own_parent(dflash, monkeypatch):
    planned = []

    def grow_trees(candidates, found, matches, requests, trees, out, stats, *_):
        if requests.slots[0] >= 0 and stats.num_sampled[0]:
            planned.append([x[0].cpu().clone() for x in (*candidates, found)])
        grow.grow_trees(candidates, found, matches, requests, trees, out, stats)

    monkeypatch.setattr(planner, "grow_trees", grow_trees)
    options = EXACT | dict(token_trees=True, context_lookup=True, verify_budget=62)
    # A real graph would not call the function above, but its stand-in does.
    settings = dict(enforce_eager=ON_GPU, graphs=True, max_model_len=512)
    text, acceptance = answer("dspark", OUR_DSPARK, options=options, **settings)
    assert text == dflash[0]
    assert acceptance.steps < 0.8 * dflash[1].steps

    tensors = load_file(SHIPPED_DRAFTS["dspark"] / "model.safetensors")
    previous, following = (
        tensors[f"markov_head.markov_w{n}.weight"].float() for n in (1, 2)
    )
    assert len(planned) > 5
    for tokens, scores, found in planned:
        for depth in range(1, 7):
            parents = [*tokens[depth - 1].tolist(), int(found[depth - 1])]
            bias = previous[parents] @ following[tokens[depth]].T
            # The backbone's logit is the same after every parent, and cancels.
            table = scores[depth]
            assert relative_error(table - table[0], bias - bias[0]) < 1e-3
