"""Under VLLM_BATCH_INVARIANT, a request's logprobs do not depend on its batch."""

import os
import sys

if __name__ == "__main__":
    os.environ.update(VLLM_BATCH_INVARIANT="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from tests.support import tiny
    from tests.support.engines import STOCK, dflash, engine, generate, greedy

    target, draft = sys.argv[1:]
    prompts = tiny.prompts(150, 3, 70, 20, 9, 200)
    options = dict(skip_tokenizer_init=True, enable_prefix_caching=False)
    with engine(target, dflash(draft), STOCK, dtype="bfloat16", **options) as llm:
        runs = [generate(llm, prompts[:n], greedy(40, logprobs=3)) for n in (1, 2, 6)]
    alone, *others = (outputs[0].outputs[0].logprobs for outputs in runs)
    assert len(alone) == 40 and all(other == alone for other in others)
