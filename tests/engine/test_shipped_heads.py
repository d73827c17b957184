"""The shipped DFlash2 and DSpark drafts, on SmolLM2 in fp32."""

import pytest

from tests.support import SMOLLM2
from tests.support.engines import (
    OUR_DFLASH2,
    OUR_DSPARK,
    OURS,
    STOCK_DFLASH2,
    STOCK_DSPARK,
    engine,
    replies,
)
from vllm import SamplingParams
from vllm.entrypoints.burst.counters import read_counters
from vllm.model_executor.drafters.shipped import shipped_config

PROMPTS = [
    "A train covers 60 miles an hour for 3 hours. How far does it go?",
    "Why do leaves change colour in the autumn?",
    "Write a short note to thank a neighbour.",
    "What is a linked list?",
]


def answer(name, expect, burst="1"):
    """The replies, and the steps that they took."""
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    params = SamplingParams(temperature=0, max_tokens=40)
    with engine(SMOLLM2, shipped_config(name), expect, burst, dtype="float32") as llm:
        before = read_counters(llm)
        outputs = llm.chat(chats, params, use_tqdm=False)
        return replies(outputs), (read_counters(llm) - before)["steps"]


@pytest.fixture(scope="module")
def dflash():
    return answer("dflash", OURS)


@pytest.mark.parametrize(
    ("name", "ours", "stock"),
    [("dflash2", OUR_DFLASH2, STOCK_DFLASH2), ("dspark", OUR_DSPARK, STOCK_DSPARK)],
)
def test_the_same_text_in_fewer_steps_than_dflash(dflash, name, ours, stock):
    text, steps = answer(name, ours)
    assert text == dflash[0] and steps < dflash[1]
    assert answer(name, stock, burst="0") == (text, pytest.approx(steps, rel=0.02))
