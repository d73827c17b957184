"""The doctor's steps: check the files, run the engine, and then the reference."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tqdm import tqdm

from vllm import LLM, SamplingParams
from vllm.config import VllmConfig
from vllm.config.burst.methods import BurstConfig
from vllm.config.burst.options import DRAFT_CHAINS
from vllm.config.burst.plan import why_stock
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.burst import engines
from vllm.entrypoints.burst.acceptance import Acceptance
from vllm.entrypoints.burst.chat_request import ChatRequest
from vllm.entrypoints.burst.doctor.diagnosis import ENGINE, Diagnosis
from vllm.entrypoints.burst.doctor.recording import Recorder, Text
from vllm.entrypoints.burst.doctor.second_opinion import SecondOpinion, wiring_of
from vllm.inputs import tokens_input
from vllm.model_executor.drafters.description import (
    WrongTarget,
    check_saved_config,
    drafter_of,
)
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

# These make the engine accept other drafts than those that are right.
IGNORED = (
    "rejection_sample_method",
    "synthetic_acceptance_length",
    "synthetic_acceptance_rates",
    "enable_adaptive_verification",
    "num_speculative_tokens_per_batch_size",
)
# And these make it draft other tokens than the reference, by design.
DRAFT_ALONE = DRAFT_CHAINS | {"draft_context": None}
# These say which draft it is and how it loads. The other keys are the user's choices.
DRAFT_KEYS = (
    *("method", "model", "num_speculative_tokens", "revision", "code_revision"),
    *("quantization", "draft_load_config", "draft_tensor_parallel_size"),
)
DEFAULT_DEPTH = 7  # Lowered to a shorter trained block, like any other K.
LEAST_STEPS = 8


def examine(
    arguments: EngineArgs,
    draft: str,
    prompts: Mapping[str, Sequence[ChatRequest]],
    max_tokens: int,
    device: str | None = None,
    with_reference: bool = True,
) -> Diagnosis:
    place = reference_device(device)
    print("Checking the configs and the draft's tensors...", file=sys.stderr)
    # A fault of the target or of a flag is bad input, and no finding about the draft.
    engines.with_speculation(arguments, None).create_engine_config()
    try:
        spec = speculation(arguments, draft)
        own = {key: value for key, value in spec.items() if key in DRAFT_KEYS}
        engines.with_speculation(arguments, own).create_engine_config()
    except ValueError as error:
        return refusal(error)
    config = engines.with_speculation(arguments, spec).create_engine_config()
    assert config.speculative_config is not None
    if isinstance(config.speculative_config.speculator_config, BurstConfig):
        spec["speculator_options"] = (
            spec.get("speculator_options") or {}
        ) | DRAFT_ALONE
        config = engines.with_speculation(arguments, spec).create_engine_config()
    notes = []
    if reason := why_stock(config.speculative_config):
        notes.append(f"Stock vLLM serves this pair: {reason}.")

    print("Starting the engine...", file=sys.stderr)
    texts, measured = decode(
        engines.with_speculation(arguments, spec), prompts, max_tokens
    )
    if not with_reference:
        return Diagnosis.of(measured, [], notes)
    print("Drafting along the same replies in the reference...", file=sys.stderr)
    try:
        opinion = second_opinion(config, texts, place)
    except Exception as error:  # transformers refuses a target in many ways.
        notes.append(f"The reference did not run: {error}")
        return Diagnosis.of(measured, [], notes)
    faults, results = opinion.give()
    return Diagnosis.of({s: measured[s] | results[s] for s in measured}, faults, notes)


def reference_device(name: str | None) -> torch.device:
    try:
        return torch.device(name or ("cuda" if torch.cuda.device_count() else "cpu"))
    except RuntimeError as error:
        raise ValueError(f"--reference-device {name!r} is no device.") from error


def speculation(arguments: EngineArgs, draft: str) -> dict[str, Any]:
    """The user's speculative config, with what it lacks taken from the draft."""
    given = engines.speculation_of(arguments)
    spec = {key: value for key, value in given.items() if key not in IGNORED}
    check_saved_config(draft, spec.get("revision"))
    saved = get_hf_file_to_dict("config.json", draft, spec.get("revision"))
    if saved is None:
        raise ValueError(f"The draft {draft!r} has no config.json, or does not exist.")
    kind = drafter_of(saved) or str(saved.get("architectures")).lower()
    method: str | None
    if draft == arguments.model:
        spec.pop("model", None)
        method = "dspark" if "dspark_block_size" in saved else "mtp"
        depth = saved.get("dspark_block_size", 1)
    else:
        spec["model"], depth = draft, DEFAULT_DEPTH
        method = next((m for m in ("dspark", "dflash") if m in kind), None)
    if method is None and "method" not in spec:
        raise ValueError(
            f"{draft!r} is no DFlash, DFlash2 or DSpark draft: its architectures are "
            f"{saved.get('architectures')}. Name its method with --spec-method."
        )
    return {"method": method, "num_speculative_tokens": depth} | spec


def refusal(error: ValueError) -> Diagnosis:
    # pydantic wraps what a config's checks raise.
    details: dict[str, Any] = getattr(error, "errors", lambda: [{}])()[0]
    cause = details.get("ctx", {}).get("error", error)
    verdict = "target" if isinstance(cause, WrongTarget) else "checkpoint"
    return Diagnosis(verdict, str(cause))


def decode(
    arguments: EngineArgs, prompts: Mapping[str, Sequence[ChatRequest]], max_tokens: int
) -> tuple[dict[str, list[Text]], dict[str, dict[str, Acceptance]]]:
    """Greedy replies, and the engine's acceptance on each set."""
    texts: dict[str, list[Text]] = {name: [] for name in prompts}
    measured = {}
    with engines.running(arguments) as llm:
        depth = engines.draft_depth(llm.llm_engine.vllm_config)
        encoded = {
            name: [engines.encode(llm, prompt, max_tokens) for prompt in each]
            for name, each in prompts.items()
        }
        for name, inputs in encoded.items():
            steps: list[int] = []
            replies = answer(llm, inputs, max_tokens, f"Answering {name}")
            for prompt, reply in zip(inputs, replies, strict=True):
                texts[name].append(text := Text(prompt, list(reply.token_ids)))
                if metrics := reply.spec_decode_metrics:
                    room = len(text.anchors(depth))
                    steps += steps_inside(metrics.per_step_accepted, room)
            if len(steps) < LEAST_STEPS:
                raise ValueError(
                    f"The replies to the {name} took {len(steps)} whole steps, too few "
                    "to judge by. Raise --max-tokens or --limit, or use other prompts."
                )
            measured[name] = {ENGINE: Acceptance.of_steps(steps, depth)}
    return texts, measured


def answer(
    llm: LLM, prompts: Sequence[list[int]], max_tokens: int, title: str
) -> list[CompletionOutput]:
    """Progress is counted in tokens, since a batch's replies all end late."""
    engine = llm.llm_engine
    params = SamplingParams(temperature=0, max_tokens=max_tokens, detokenize=False)
    for index, prompt in enumerate(prompts):
        engine.add_request(str(index), tokens_input(prompt), params)
    replies: dict[int, CompletionOutput] = {}
    with tqdm(desc=title, total=len(prompts) * max_tokens, unit="token") as bar:
        while engine.has_unfinished_requests():
            for output in engine.step():
                assert isinstance(output, RequestOutput)
                replies[int(output.request_id)] = reply = output.outputs[0]
                if output.finished:
                    bar.total -= max_tokens - len(reply.token_ids)
            bar.update(sum(len(each.token_ids) for each in replies.values()) - bar.n)
    return [replies[index] for index in range(len(prompts))]


def steps_inside(accepted: Sequence[int], anchors: int) -> list[int]:
    """Without those whose drafts pass the reply's end, where the reference is blind."""
    steps, anchor = [], 0
    for count in accepted:
        if anchor < anchors:
            steps.append(count)
        anchor += count + 1
    return steps


def second_opinion(
    config: VllmConfig, texts: Mapping[str, Sequence[Text]], device: torch.device
) -> SecondOpinion:
    taps = wiring_of(config).draft.tapped_layers
    recorder = Recorder(config.model_config, device)
    recordings = {name: recorder.record(each, taps) for name, each in texts.items()}
    lent = recorder.lent
    del recorder
    return SecondOpinion(config, recordings, lent)
