"""Each family of targets gives transformers' text, with drafts accepted and undone."""

import pytest

from tests.support import tiny
from tests.support.drafts import check_with_rollback
from tests.support.engines import ON_GPU, engine, mtp
from tests.support.families import DeepSeek, MiMo, Qwen, QwenMoe

pytestmark = pytest.mark.skipif(ON_GPU, reason="these layers have no fp32 on a GPU")


def start(family, spec, expect, **options):
    options |= family.engine_options
    return engine(family.folder, spec, expect, skip_tokenizer_init=True, **options)


@pytest.mark.parametrize("kind", [Qwen, QwenMoe, MiMo, DeepSeek])
def test_mtp(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")
    family = kind(tmp_path)
    live = ["BurstMTPSpeculator", "BurstRejectionSampler", family.mtp_class]
    with start(family, mtp(), live, max_num_batched_tokens=32) as llm:
        check_with_rollback(llm, family, tiny.prompts(40, 3), 16)
