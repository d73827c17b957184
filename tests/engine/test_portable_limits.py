"""Without a GPU, an engine that needs one is refused by the name of the feature."""

import pytest

from tests.support import tiny
from tests.support.engines import NO_DRAFT, engine
from tests.support.families import deepseek_v3

pytestmark = pytest.mark.cpu_only


def check_refusal(target, name, **flags):
    with (
        pytest.raises(NotImplementedError, match=f"{name}.* needs a GPU"),
        engine(target, None, NO_DRAFT, skip_tokenizer_init=True, **flags),
    ):
        pass


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ({"enable_lora": True}, "LoRA"),
        ({"offload_group_size": 2}, "offload_group_size"),
    ],
)
def test_engine_flags(target, flags, name):
    check_refusal(target, name, **flags)


def test_a_cache_format_of_mla(tmp_path):
    target = tiny.save(deepseek_v3(), tmp_path)
    check_refusal(target, "MLA with kv_cache_dtype=fp8_e5m2", kv_cache_dtype="fp8_e5m2")
