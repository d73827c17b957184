"""The shipped DFlash2 and DSpark drafts, on SmolLM2 in fp32.

Their gain over DFlash is too small to show in so few steps: see benchmarks/shipped.py.
"""

import pytest

from tests.support import SMOLLM2
from tests.support.engines import (
    EXACT,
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
from vllm.model_executor.drafters.shipped import shipped_config

pytestmark = pytest.mark.usefixtures("downloaded_smollm2")
PROMPTS = [
    "A train covers 60 miles an hour for 3 hours. How far does it go?",
    "Why do leaves change colour in the autumn?",
    "Write a short note to thank a neighbour.",
    "What is a linked list?",
]


def answer(name, expect, burst="1"):
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    params = SamplingParams(temperature=0, max_tokens=40)
    spec = shipped_config(name) | {"speculator_options": EXACT}
    with engine(SMOLLM2, spec, expect, burst, dtype="float32") as llm:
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
