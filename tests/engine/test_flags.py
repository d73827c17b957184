"""Whatever flags stock serves, we serve, with plain decoding's tokens.

Set FLAG_DRAWS to a range such as 0-100 to draw more engines than the usual few.
"""

import os
import random
from functools import partial

import pytest

from tests.support.eagle import Eagle3
from tests.support.engines import DEFAULTS, OURS, STOCK, STOCK_EAGLE3, dflash, engine
from tests.support.feature_drafts import Standalone
from tests.support.requests import MIX, SMALL, plain_replies, serve

pytestmark = pytest.mark.cpu_only  # On a GPU, near-ties flip with the batch's shape.
DRAWS = range(*map(int, os.environ.get("FLAG_DRAWS", "0-3").split("-")))
# A value that is listed more often is drawn more often.
FLAGS = dict(
    max_num_batched_tokens=[16, 33, 48, 100, 256],
    max_num_seqs=[1, 2, 5, 16, 16],
    max_model_len=[48, 64, 96, 400],
    long_prefill_token_threshold=[0, 0, 9, 20],
    enable_prefix_caching=[True, True, False],
    async_scheduling=[True, True, False],
    block_size=[16, 16, 32],
    num_gpu_blocks_override=[None, None, 40],
    disable_hybrid_kv_cache_manager=[None, None, True],
    scheduling_policy=["fcfs", "fcfs", "priority"],
    logprobs_mode=["raw_logprobs", "raw_logprobs", "processed_logprobs"],
    scheduler_cls=[None] * 5 + ["tests.support.custom.CountingScheduler"],
    kernel_config=[{"enable_jit_warmup": on} for on in (False, False, True)],
    graphs=[True, True, False],
)
SPECS = [{}] * 6 + [
    {"use_local_argmax_reduction": True},
    {"enforce_eager": True},
    {"num_speculative_tokens_per_batch_size": [(1, 2, 3), (3, 64, 1)]},
]
OPTIONS = dict(
    verify_budget=["auto"] * 4 + [None, 9, 62],
    context_lookup=[True, True, True, False],
    token_trees=[True, True, True, False],
    draft_weights=["fp8", "int8"],
    draft_context=[4096, 64],
    time_steps=[False, True],
)


@pytest.fixture(scope="module")
def drafters(predictable_pair, tmp_path_factory):
    """Each has its speculative config, and the classes of ours and of stock's."""
    target, draft = predictable_pair
    eagle, model = (
        kind(target, tmp_path_factory.mktemp("draft")) for kind in (Eagle3, Standalone)
    )
    stock_model = ["StandaloneARSpeculator", STOCK[1], model.live[2]]
    return [
        (partial(dflash, draft), OURS, STOCK),
        (eagle.spec, eagle.live, STOCK_EAGLE3),
        (model.spec, model.live, stock_model),
    ]


def draw(seed, make_spec):
    source = random.Random(seed)
    flags = {name: source.choice(values) for name, values in FLAGS.items()}
    options = DEFAULTS | {name: source.choice(v) for name, v in OPTIONS.items()}
    spec = make_spec(source.choice([1, 3, 7, 7]), **source.choice(SPECS))
    # Our own options are refused where they cannot work, which a user would mend.
    has_schedule = "num_speculative_tokens_per_batch_size" in spec
    if options["verify_budget"] == "auto" and (has_schedule or flags["scheduler_cls"]):
        options["verify_budget"] = None
    if options["verify_budget"] in (9, 62) and not options["token_trees"]:
        options["context_lookup"] = True
    fitting = [i for i, (n, _) in enumerate(MIX) if n < flags["max_model_len"]]
    chosen = source.choices(fitting, k=7)  # A repeat hits the prefix cache.
    arrivals = [*zip(sorted(source.choices(range(20), k=7)), chosen, strict=True)]
    return flags, spec | {"speculator_options": options}, arrivals


def check(pair, flags, spec, arrivals, live=OURS):
    expected = [
        plain_replies(pair[0])[index][: flags["max_model_len"] - MIX[index][0]]
        for _, index in arrivals
    ]
    with engine(pair[0], spec, live, **SMALL | flags) as llm:
        assert serve(llm, arrivals) == expected


@pytest.mark.parametrize("seed", DRAWS)
def test_drawn_flags_and_requests(predictable_pair, drafters, seed):
    make_spec, live, stock = drafters[seed % len(drafters)]
    flags, spec, arrivals = draw(seed, make_spec)
    print(flags, spec, arrivals)
    try:
        check(predictable_pair, flags, spec, arrivals, live)
    except Exception as ours:
        try:
            with engine(predictable_pair[0], spec, stock, "0", **SMALL | flags) as llm:
                serve(llm, arrivals)
        except Exception as stocks:
            if type(stocks) is type(ours):
                pytest.skip(f"Stock fails too: {stocks!r}")
        raise


def test_the_warm_ups_fit_the_drafts_buffers(predictable_pair):
    """One has all 50 requests, and the last is uneven and replays a tree's graph."""
    flags = dict(max_num_batched_tokens=100, max_num_seqs=50, max_model_len=400)
    flags["kernel_config"] = {"enable_jit_warmup": True}
    spec = dflash(predictable_pair[1])
    check(predictable_pair, flags | {"graphs": True}, spec, [(0, 1), (1, 5)])


def test_a_fixed_budget_is_cut_to_the_limits(predictable_pair, caplog):
    """vLLM's warm-up stays inside the context, and a cached prompt is scheduled."""
    flags = dict(max_num_batched_tokens=48, max_model_len=96, max_num_seqs=1)
    flags |= dict(graphs=True, kernel_config={"enable_jit_warmup": True})
    options = DEFAULTS | {"verify_budget": 62}
    spec = dflash(predictable_pair[1], speculator_options=options)
    check(predictable_pair, flags, spec, [(0, 2), (15, 2), (15, 11)])
    assert "14 drafts a request, since max_model_len leaves no room" in caplog.text
