"""A random draft is never right, so whatever is accepted here was looked up."""

import pytest
import torch

from tests.support import tiny
from tests.support.engines import (
    DEFAULTS,
    NO_DRAFT,
    ON_GPU,
    OUR_DFLASH2,
    counter,
    dflash,
    engine,
    generate,
    greedy,
    mtp,
    our_mtp,
    replies,
)
from tests.support.families import QwenMoe
from vllm import SamplingParams
from vllm.entrypoints.burst.counters import read_acceptance

LOOKUP = DEFAULTS | {"context_lookup": True, "token_trees": False}
SMALL = dict(dtype="float32", skip_tokenizer_init=True, block_size=16)
# So few tokens are allowed that every reply soon repeats itself.
FEW = dict(allowed_token_ids=[3, 5, 8])
PARAMS = [
    greedy(60, **FEW),
    greedy(53),
    SamplingParams(temperature=0.1, seed=1, max_tokens=60, ignore_eos=True, **FEW),
    SamplingParams(temperature=1, seed=2, max_tokens=30, top_k=5, ignore_eos=True),
]


def decode(llm):
    return replies(generate(llm, tiny.prompts(70, 33, 64, 50), PARAMS))


def test_past_the_drafts_depth_under_preemption(target, tmp_path):
    with engine(target, None, NO_DRAFT, **SMALL) as llm:
        plain = decode(llm)
    options = LOOKUP | {"verify_budget": 12}
    spec = dflash(tiny.save_dflash2(tmp_path), 3, speculator_options=options)
    tight = dict(num_gpu_blocks_override=20, max_num_batched_tokens=72)
    with engine(target, spec, OUR_DFLASH2, **SMALL, **tight) as llm:
        ours = decode(llm)
        # On a GPU attention multiplies in TF32, and the second reply has near-ties.
        for index in (0, 2, 3) if ON_GPU else range(4):
            assert ours[index] == plain[index]
        assert counter(llm, "num_preemptions") > 0
        assert read_acceptance(llm).by_position[11] > 0
        assert llm.collective_rpc("draft_depth") == [3]


@pytest.mark.skipif(ON_GPU, reason="these layers have no fp32 on a GPU")
def test_behind_mtp_on_a_hybrid(tmp_path):
    family, prompts = QwenMoe(tmp_path), tiny.prompts(9)
    live = our_mtp(family)
    spec = mtp(speculator_options=LOOKUP | {"verify_budget": 6})
    with engine(family.folder, spec, live, skip_tokenizer_init=True) as llm:
        params = greedy(32, allowed_token_ids=[3], logprobs=1)
        [output] = generate(llm, prompts, params)
        assert read_acceptance(llm).by_position[5] > 0.2
    # The reply is forced, so its logprobs are what shows a wrong recurrent state.
    logits = family.oracle.target(torch.tensor([prompts[0] + [3] * 31])).logits[0]
    expected = logits[-32:].log_softmax(1)[:, 3].tolist()
    ours = [place[3].logprob for place in output.outputs[0].logprobs]
    assert ours == pytest.approx(expected, abs=1e-3)
