import pytest

from tests.support import tiny
from tests.support.engines import (
    NO_DRAFT,
    OURS,
    dflash,
    engine,
    generate,
    greedy,
    replies,
)
from tests.support.oracle import Oracle


@pytest.mark.parametrize("expect", [OURS, NO_DRAFT], ids=["DFlash", "no draft"])
def test_greedy_tokens_equal_transformers(target, draft, expect):
    spec, prompts = dflash(draft) if expect == OURS else None, tiny.prompts(1, 16, 45)
    with engine(target, spec, expect, dtype="float32", skip_tokenizer_init=True) as llm:
        ours = replies(generate(llm, prompts, greedy(24)))
    oracle = Oracle(target)
    assert ours == [oracle.greedy(*pair) for pair in zip(prompts, ours, strict=True)]
