"""Public hybrids are in bf16, in which vLLM's recurrent kernels then compute."""

import pytest
import torch

from tests.support import hybrids, tiny
from tests.support.engines import NO_DRAFT, engine, generate, greedy
from tests.support.oracle import Oracle

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize("make", [hybrids.qwen3_next, hybrids.nemotron_h])
def test_a_hybrid_gives_the_fp32_models_logprobs(make, tmp_path):
    target, [prompt] = hybrids.save(make, tmp_path), tiny.prompts(20)
    options = dict(dtype="bfloat16", skip_tokenizer_init=True)
    with engine(target, None, NO_DRAFT, enable_prefix_caching=False, **options) as llm:
        [output] = generate(llm, [prompt], greedy(6, logprobs=0))
    tokens, logprobs = list(output.outputs[0].token_ids), output.outputs[0].logprobs
    ours = [row[token].logprob for row, token in zip(logprobs, tokens, strict=True)]
    with torch.no_grad():
        logits = Oracle(target).target(torch.tensor([prompt + tokens[:-1]])).logits
    expected = logits[0, -6:].log_softmax(1)[range(6), tokens]
    assert ours == pytest.approx(expected.tolist(), abs=0.3)
