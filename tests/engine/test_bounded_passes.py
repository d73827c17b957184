"""`draft_context` for the drafts that read the target's features a token at a time."""

from itertools import cycle
from unittest.mock import patch

import pytest
import torch

from tests.support import tiny
from tests.support.eagle import Eagle3
from tests.support.engines import (
    DEFAULTS,
    ON_GPU,
    configure,
    engine,
    generate,
    greedy,
    replies,
)
from vllm.config.burst.plan import get_plan
from vllm.v1.core.sched.burst.budget import Budget

RECENT, PAGE = 64, 16


def attentive(target, folder):
    """A random draft's tokens would hardly depend on its context."""
    draft = Eagle3(target, folder)
    attention = draft.layers[0].self_attn
    attention.q_proj.weight.data *= 3
    attention.o_proj.weight.data *= 10
    tiny.rewrite(draft.folder, lambda _: draft.state_dict())
    return draft


def record_chains(worker):
    """Give a list that gets each request's anchor, dropped tokens and chain."""
    runner, drafted = worker.model_runner, []
    speculator = runner.speculator

    def plan_drafts(drafts, wanted):
        batch, num_sampled = speculator.step
        lengths = runner.req_states.total_len.gpu[batch.idx_mapping].tolist()
        for i, request in enumerate(batch.req_ids):
            if wanted and num_sampled[i]:
                chain = drafts[i, : speculator.passes.latest].tolist()
                request, dropped = request.rpartition("-")[0], speculator.dropped[i]
                drafted.append((request, lengths[i] - 1, int(dropped), chain))
        return type(speculator).plan_drafts(speculator, drafts, wanted)

    speculator.plan_drafts = plan_drafts
    return drafted


def regret(draft, text, anchor, chain, dropped):
    scores = draft.draft_scores(text, anchor, chain, range(PAGE, PAGE + dropped))
    return float((scores.amax(1) - scores[range(len(chain)), chain]).max())


@pytest.mark.parametrize("trees", [True, False], ids=["trees", "chains"])
def test_every_pass_sees_the_first_and_latest_tokens(predictable_pair, trees, tmp_path):
    """Chains change their width too, and run a pass for each draft."""
    target, draft = predictable_pair[0], attentive(predictable_pair[0], tmp_path)
    options = DEFAULTS | dict(draft_weights="original", draft_head="full")
    options |= dict(draft_context=RECENT, token_trees=trees)
    sizes = dict(max_model_len=384, max_num_batched_tokens=64, block_size=PAGE)
    spec, prompts = draft.spec(5, speculator_options=options), tiny.prompts(20, 330)
    with engine(
        target, spec, draft.live, graphs=True, skip_tokenizer_init=True, **sizes
    ) as llm:
        [drafted] = llm.collective_rpc(record_chains)
        widths = [12] if trees else [5, 2, 0, 2]
        with patch.object(Budget, "width", side_effect=cycle(widths)):
            outputs = generate(llm, prompts, greedy(24))
    for prompt, reply in zip(prompts, replies(outputs), strict=True):
        same = map(int.__eq__, reply, draft.oracle.greedy(prompt, reply))
        assert sum(same) >= len(reply) - 2 * ON_GPU
    texts = {
        o.request_id: [*o.prompt_token_ids, *o.outputs[0].token_ids] for o in outputs
    }
    regrets = []
    for request, anchor, dropped, chain in drafted:
        if anchor < len(text := texts[request]):
            assert (dropped > 0) == (anchor > 300)
            if dropped:
                assert RECENT <= anchor - PAGE - dropped < 2 * RECENT
            regrets.append(
                [regret(draft, text, anchor, chain, n) for n in (dropped, 0)]
            )
    bounded, unbounded = torch.tensor(regrets).amax(0).tolist()
    assert bounded < (2.5 if ON_GPU else 0.01) and unbounded > 4
    assert trees or {len(chain) for *_, chain in drafted} == {2, 5}


def test_only_a_bound_that_is_asked_for_applies(predictable_pair, tmp_path):
    target, draft = predictable_pair[0], Eagle3(predictable_pair[0], tmp_path)
    for given, expected in ({}, None), ({"draft_context": 4096}, 4096):
        options = {"speculator_options": given}
        spec = configure(target, draft.folder, method=draft.method, spec=options)
        assert get_plan(spec).options.draft_context == expected
