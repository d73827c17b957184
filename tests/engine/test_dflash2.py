"""DFlash2's scores and drafts equal those of its authors' package."""

import pytest

from tests.support import tiny
from tests.support.drafts import SYNTHETIC, WINDOWED, check, staggered
from tests.support.engines import OUR_DFLASH2, dflash, engine
from tests.support.oracle import Oracle

UNUSUAL = dict(
    conv_kernel_size=3,
    selector_top_k=5,
    input_embedding_scale=2.5,
    output_multiplier=0.7,
    final_logit_softcapping=2.0,
)


def dflash2_engine(target, draft, drafts=7, **options):
    spec = dflash(draft, drafts, **SYNTHETIC)
    return engine(target, spec, OUR_DFLASH2, skip_tokenizer_init=True, **options)


@pytest.mark.parametrize(
    ("options", "changes", "drafts"),
    [({}, WINDOWED | {"is_causal": False}, 7), (UNUSUAL, {}, 4)],
    ids=["as published", "three taps and scaled logits"],
)
def test_drafts_equal_the_authors(target, tmp_path, options, changes, drafts, caplog):
    draft = tiny.save_dflash2(tmp_path, options, **changes)
    prompts = tiny.prompts(90, 5, 17, 2)
    with dflash2_engine(target, draft, drafts, max_num_batched_tokens=72) as llm:
        check(llm, Oracle(target, draft), lambda: staggered(llm, prompts, 10))
    assert f"is active: DFlash2 drafter ({drafts} greedy" in caplog.text


@pytest.mark.gpu
def test_compiled_graphs_draft_like_eager(target, tmp_path):
    draft, prompts = tiny.save_dflash2(tmp_path), tiny.prompts(5, 70, 32, 2, 9)
    oracle, sizes = Oracle(target, draft), {"cudagraph_capture_sizes": [8, 32, 64]}
    with dflash2_engine(target, draft, compilation_config=sizes) as llm:
        llm.collective_rpc("forbid_synchronization")
        for eager in (False, True):
            _, drafts = check(llm, oracle, lambda: staggered(llm, prompts, 32), eager)
            assert all((draft.logits is not None) == eager for draft in drafts)
