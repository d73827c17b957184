"""Starts one engine with vLLM's own cache sizing and warm-ups, loads it, and reports.

    python -m tests.support.start_up SIDE TARGET DRAFT K CARD_GIB FLAGS

Many of these share one GPU. Each is shown a card of its own, on which only its own
process uses memory, and then takes only a little of the cache that it was given.
"""

import json
import os
import sys
from unittest.mock import patch

import pynvml
import torch

MAX_BLOCKS_TAKEN = 6000


def usage_by_process():
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
    return {process.pid: process.usedGpuMemory for process in processes}


def own_pid():
    """In a container the driver has other process ids, so an allocation marks ours."""
    torch.zeros(1, device="cuda")
    for size in range(101, 141, 2):
        size = (size + os.getpid() % 50 * 2) << 21
        before = usage_by_process()
        marker = torch.empty(size, dtype=torch.uint8, device="cuda")
        grown = [
            p for p, n in usage_by_process().items() if n - before.get(p, 0) == size
        ]
        del marker
        torch.cuda.empty_cache()
        if len(grown) == 1:
            return grown[0]
    raise RuntimeError(f"The driver does not list this process: {usage_by_process()}")


def main(side, target, draft, drafts, card_gib, flags):
    os.environ.update(VLLM_BURST=str(int(side != "stock")))
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from tests.support.engines import dflash, generate, greedy
    from vllm import LLM, SamplingParams
    from vllm.utils import mem_utils
    from vllm.v1.worker import gpu_worker
    from vllm.v1.worker.gpu import warmup
    from vllm.v1.worker.gpu.spec_decode.burst.tree.layers import attention

    pynvml.nvmlInit()
    pid, total, given = own_pid(), int(card_gib) << 30, []

    def own_card(device=None):
        return total - usage_by_process()[pid], total

    def take_little(*args, measure=gpu_worker.measure_kv_cache_blocks, **named):
        given.append(measure(*args, **named))
        return min(given[-1], MAX_BLOCKS_TAKEN)

    patch.object(mem_utils, "device_memory_info", own_card).start()
    patch.object(gpu_worker, "measure_kv_cache_blocks", take_little).start()

    def within_the_draft(tokens, prompts, length, pack=warmup._pack_prefill_lens):
        """Stock's draft has buffers for no more requests, and must give a baseline."""
        fitting = json.loads(flags)["max_num_batched_tokens"] // (int(drafts) + 1)
        return pack(tokens, min(prompts, fitting - 1), length)

    if side == "stock":
        warmup._pack_prefill_lens = within_the_draft
    if side == "chains":  # As when the loaded target's backend cannot take trees.
        attention.KNOWN_IMPLS = ()
    llm = LLM(
        target,
        speculative_config=dflash(draft, int(drafts)),
        load_format="dummy",
        skip_tokenizer_init=True,
        **json.loads(flags),
    )
    runner = llm.llm_engine.model_executor.driver_worker.worker.model_runner
    assert hasattr(runner, "trees") == (side != "stock")
    assert (getattr(runner, "trees", None) is not None) == (side == "trees")
    # As many requests as may run, of each kind of sampling, beside long prefills.
    kinds = [
        greedy(24),
        SamplingParams(max_tokens=24, ignore_eos=True, top_p=0.9),
        SamplingParams(max_tokens=24, ignore_eos=True, presence_penalty=1, logprobs=2),
    ]
    lengths = [5] * runner.max_num_reqs + [900, 3000] * 4
    prompts = [list(range(index, index + n)) for index, n in enumerate(lengths)]
    if side == "stock":  # Its top-p on flat logits would keep the others waiting.
        prompts = prompts[-10:]
    for mix in kinds[:2], kinds:
        params = [mix[index % len(mix)] for index in range(len(prompts))]
        outputs = generate(llm, prompts, params)
        assert all(len(output.outputs[0].token_ids) == 24 for output in outputs)
    print("RESULT", given[0] * llm.llm_engine.vllm_config.cache_config.block_size)


if __name__ == "__main__":
    main(*sys.argv[1:])
