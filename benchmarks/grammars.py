"""What guides gain with JSON schemas: tokens a step, and the host's time for masks.

The shipped DFlash draft and its target answer prompts of our own, on which nothing was
tuned. The recorded trees are then masked again at Qwen3's size of vocabulary.
"""

import argparse
import json
import tempfile
import time
from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from transformers import AutoTokenizer

from benchmarks.acceptance import start
from benchmarks.engine_process import runner_of
from benchmarks.report import Report
from benchmarks.serving_schemas import object_of, widen_tokenizer
from benchmarks.widened import QWEN3_8B
from vllm import SamplingParams
from vllm.entrypoints.burst.counters import read_acceptance
from vllm.entrypoints.burst.option_types import positive
from vllm.model_executor.drafters.shipped import fetch_target, shipped_config
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core.sched.burst.grammars import TOKEN_MASK, NodeMasks
from vllm.v1.request import Request
from vllm.v1.spec_decode.burst.messages import SKIP_SHIFT
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend

TEXT, WHOLE, FLAG = ({"type": name} for name in ("string", "integer", "boolean"))
STOP = object_of(place=TEXT, hours=WHOLE, needs_booking=FLAG)
SCHEMAS = {
    "File a ticket for this complaint: {}.": object_of(
        subject=TEXT, severity={"enum": ["minor", "major"]}, next_action=TEXT
    ),
    "Recommend a book about {}.": object_of(
        book_title=TEXT, author=object_of(name=TEXT, born=WHOLE), why_read_it=TEXT
    ),
    "Plan a day out for someone who is tired of {}.": object_of(
        city=TEXT, stops={"type": "array", "items": STOP}
    ),
    "Write a short blog post about {}.": object_of(headline=TEXT, body=TEXT),
}
TOPICS = "late trains", "noisy neighbours", "slow computers", "cold weather"
SAMPLINGS = {"greedy": dict(temperature=0), "sampled": dict(temperature=0.7, top_k=20)}
CHAIN, VOCAB, MAX_TOKENS = 7, QWEN3_8B["vocab_size"], 80


def answer(llm, sampling, is_guided):
    """Give the tokens a step, and for each request its schema and its steps."""
    chats, params, steps = [], [], {}
    for seed, (question, topic) in enumerate(product(SCHEMAS, TOPICS)):
        schema = json.dumps(SCHEMAS[question])
        ending = f" Reply in JSON{'' if seed % 2 else ' with this schema: ' + schema}."
        chats.append([{"role": "user", "content": question.format(topic) + ending}])
        fields = dict(structured_outputs=StructuredOutputsParams(json=schema))
        fields |= SAMPLINGS[sampling]
        params.append(SamplingParams(seed=seed, max_tokens=MAX_TOKENS, **fields))
    masks = llm.llm_engine.engine_core.engine_core.scheduler.node_masks
    planner = runner_of(llm).speculator.planner

    def fill(trees, real=masks.fill):
        for request, drafts in trees:
            key = request.request_id, request.sampling_params.structured_outputs.json
            steps.setdefault(key, []).append((request.output_token_ids[:], drafts[:]))
        return real(trees)

    before, guides = read_acceptance(llm), planner.guides if is_guided else None
    with patch.object(masks, "fill", fill), patch.object(planner, "guides", guides):
        masks.guides.sent.clear()
        outputs = llm.chat(chats, params, use_tqdm=False)
    replies = [list(output.outputs[0].token_ids) for output in outputs]
    records = [(schema, each) for (_, schema), each in steps.items()]
    return (read_acceptance(llm) - before).tokens_a_step, replies, records


def first_chain(drafts):
    """Follow each node's likeliest child, which comes first."""
    chain, last = [], 0
    for node, draft in enumerate(drafts, 1):
        if draft >= 0 and node - 1 - (draft >> SKIP_SHIFT) == last:
            chain, last = [*chain, draft & TOKEN_MASK], node
    return (chain + [-1] * CHAIN)[:CHAIN]


def build_manager(tokenizer):
    model = SimpleNamespace(is_diffusion=False, skip_tokenizer_init=True)
    model.get_vocab_size, model.hf_config = (
        lambda: VOCAB,
        SimpleNamespace(model_type=""),
    )
    config = SimpleNamespace(
        model_config=model,
        parallel_config=SimpleNamespace(distributed_executor_backend=None),
        scheduler_config=SimpleNamespace(max_num_seqs=8),
        structured_outputs_config=SimpleNamespace(
            enable_in_reasoning=False, disable_any_whitespace=False
        ),
        speculative_config=None,
        num_spec_tokens_for_verification=CHAIN,
    )
    manager = StructuredOutputManager(config)
    manager.backends["xgrammar"] = XgrammarBackend(config, tokenizer, VOCAB)
    return manager


def mask_ms(manager, fill, records, load):
    """Time `fill`, and the copy that the runner makes. Every step has `load` trees."""
    staged, times = np.ones((load * 64, VOCAB // 32), dtype=np.int32), []
    waiting, running = iter(records * 2), []
    while True:
        running = [each for each in running if each[1]]
        while len(running) < load:
            if (record := next(waiting, None)) is None:
                return 1e3 * float(np.mean(times))
            structured = StructuredOutputsParams(json=record[0])
            params = SamplingParams(structured_outputs=structured)
            request = Request(str(len(times) * load + len(running)), [0], params, None)
            key = request.structured_output_request.structured_output_key
            grammar = manager.backends["xgrammar"].compile_grammar(*key)
            request.structured_output_request.grammar = grammar
            running.append((request, record[1][:]))
        trees = []
        for request, steps in running:
            output, drafts = steps.pop(0)
            request.append_output_token_ids(new := output[request.num_output_tokens :])
            assert manager.accept_tokens(request, new)
            trees.append((request, drafts))
        began = time.process_time()
        masks = fill(trees)
        staged[: len(masks)] = masks
        times.append(time.process_time() - began)


def compare_masks(report, manager, unguided, guided, budget):
    def stock(trees):
        requests = {request.request_id: request for request, _ in trees}
        chains = {request.request_id: chain for request, chain in trees}
        return manager.grammar_bitmask(requests, list(requests), chains)

    chains = [(s, [(out, first_chain(d)) for out, d in each]) for s, each in unguided]
    masks = NodeMasks(manager, VOCAB)
    for load in 1, 8:
        sides = (stock, chains), (lambda x: masks.fill(x).grammar_bitmask, guided)
        # The first round also builds the guides.
        times = [min(mask_ms(manager, *side, load) for _ in range(3)) for side in sides]
        case = f"masks, {load} at a time: chains of {CHAIN} and trees of {budget}"
        report.add(case, *times, "ms a step")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budgets", nargs="+", type=positive, default=[15])
    parser.add_argument("--samplings", nargs="+", choices=SAMPLINGS, default=SAMPLINGS)
    args, source = parser.parse_args(), fetch_target()
    with tempfile.TemporaryDirectory() as folder:
        widen_tokenizer(source, folder, VOCAB)
        manager = build_manager(AutoTokenizer.from_pretrained(folder))
    report = Report("grammars", partial=True)
    for budget in args.budgets:
        spec = shipped_config("dflash")
        spec["speculator_options"] = {"verify_budget": budget}
        sizes = dict(max_num_seqs=16, kv_cache_memory_bytes=1 << 30)
        engine = start(True, str(source), spec, dtype="float32", **sizes)
        for sampling in args.samplings:
            unguided, guided = (engine.call(answer, sampling, x) for x in (False, True))
            assert unguided[1] == guided[1], "A guide has changed a reply."
            case = f"{sampling}, budget {budget}: without and with guides"
            report.add(case, unguided[0], guided[0], "tokens a step", True)
            if sampling == "greedy":
                compare_masks(report, manager, unguided[2], guided[2], budget)
        engine.close()


if __name__ == "__main__":
    main()
