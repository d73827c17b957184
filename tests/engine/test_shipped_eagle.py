"""The shipped EAGLE-3 draft, on SmolLM2 in fp32."""

import pytest

from tests.engine.test_shipped_heads import PROMPTS
from tests.support import SMOLLM2
from tests.support.engines import (
    DEFAULTS,
    EXACT,
    OUR_EAGLE3,
    STOCK_EAGLE3,
    engine,
    replies,
)
from tests.support.oracle import Oracle
from vllm import SamplingParams
from vllm.entrypoints.burst.counters import read_acceptance
from vllm.model_executor.drafters.shipped import shipped_config

pytestmark = [pytest.mark.cpu_only, pytest.mark.usefixtures("downloaded_smollm2")]


def answer(expect, options):
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS[:2]]
    params = SamplingParams(temperature=0, max_tokens=32)
    spec = shipped_config("eagle3") | {"speculator_options": options}
    burst = str(int(expect == OUR_EAGLE3))
    with engine(SMOLLM2, spec, expect, burst, dtype="float32") as llm:
        if options.get("token_trees"):
            assert llm.collective_rpc("has_trees") == [True]
        outputs = llm.chat(chats, params, use_tqdm=False)
        return outputs, read_acceptance(llm).tokens_a_step


@pytest.fixture(scope="module")
def stock():
    return answer(STOCK_EAGLE3, EXACT)


def test_stock_loads_it_and_accepts_its_drafts(stock):
    assert stock[1] > 1.5


def test_trees_accept_more_and_give_plain_decodings_tokens(stock):
    """With no lookup, the gain is that of the draft's own branches."""
    trees = dict(token_trees=True, context_lookup=False, verify_budget=15)
    outputs, length = answer(OUR_EAGLE3, DEFAULTS | trees)
    oracle = Oracle(SMOLLM2)
    for output, reply in zip(outputs, replies(outputs), strict=True):
        assert reply == oracle.greedy(output.prompt_token_ids, reply)
    assert length > 1.1 * stock[1]
