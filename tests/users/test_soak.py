import asyncio
from collections import Counter
from unittest.mock import Mock

from benchmarks import soak


def test_steps_without_drafts_do_not_flatter_a_round(monkeypatch):
    """The second round accepts more for each drafted step, and is slower."""
    rounds, totals = iter([(80, 48), (72, 24)]), Counter()

    async def fixed_questions():
        accepted, drafted_steps = next(rounds)
        totals["generation_tokens_total"] += 128
        totals["spec_decode_num_accepted_tokens_total"] += accepted
        totals["spec_decode_num_drafts_total"] += drafted_steps

    monkeypatch.setattr(soak, "metric", lambda url, name: totals[name])
    asker = Mock(fixed_questions=fixed_questions)
    assert asyncio.run(soak.tokens_a_step("", asker, rounds=2)) == 128 / 48
