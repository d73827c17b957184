"""The command's steps: check the input, write replies, train, and measure."""

import json
import sys
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from random import Random

import torch
from safetensors.torch import load_file
from tqdm import tqdm

from vllm.config import CompilationMode
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.burst import engines
from vllm.entrypoints.burst.acceptance import Acceptance
from vllm.entrypoints.burst.counters import read_acceptance
from vllm.entrypoints.burst.prompt_file import BadRows, iter_requests
from vllm.entrypoints.burst.train import draft_files, replies, report
from vllm.entrypoints.burst.train.answering import Answerer
from vllm.entrypoints.burst.train.drafts import (
    Draft,
    as_chains,
    open_draft,
    speculative_config,
)
from vllm.entrypoints.burst.train.features import WORKER_EXTENSION, FeatureSource
from vllm.entrypoints.burst.train.job import Job
from vllm.entrypoints.burst.train.new_configs import Json
from vllm.entrypoints.burst.train.own_prompts import write_prompts
from vllm.entrypoints.burst.train.progress import Progress
from vllm.entrypoints.burst.train.prompts import (
    MAX_HELD_OUT,
    MIN_TRAINING_PROMPTS,
    Prompts,
    num_validation,
)
from vllm.entrypoints.burst.train.replicas import replicas_on
from vllm.entrypoints.burst.train.reply_log import ReplyLog
from vllm.entrypoints.burst.train.sizing import (
    Sizes,
    capture_all_decode_batches,
    count_training_gpus,
    with_training_defaults,
)
from vllm.entrypoints.burst.train.trainer import Trainer
from vllm.entrypoints.burst.train.workspace import Workspace, replacing
from vllm.model_executor.drafters.shipped import find_draft
from vllm.platforms import current_platform
from vllm.plugins.burst import why_inactive
from vllm.utils.system_utils import set_env_var

# Writing replies takes up to this share of the time, and training the rest.
REPLY_SHARE = 0.4
# A measuring engine runs this many requests at a time, so that it has few graphs.
MEASURED_REQUESTS = 64


def make_draft(job: Job, arguments: EngineArgs) -> Json:
    """Write the draft into `job.out`, and give the record of how it was made."""
    if reason := why_inactive():
        raise ValueError(f"train cannot run here, since {reason}.")
    workspace = Workspace(job.out, job.draft and find_draft(job.draft))
    if max(arguments.data_parallel_size, arguments.pipeline_parallel_size) > 1:
        raise ValueError(
            "train cannot read features under data or pipeline parallelism. Split the "
            "target with --tensor-parallel-size."
        )
    if job.max_tokens < 2:
        raise ValueError(
            "--max-tokens must be at least 2, or there is nothing to draft."
        )
    prompts = _users_prompts(job, job.data) if job.data else None
    target = engines.with_speculation(arguments, None).create_model_config()
    draft = open_draft(job, arguments)
    num_gpus = count_training_gpus(arguments, job.draft_gpus)
    sizes = Sizes.of(draft, target, arguments.tensor_parallel_size, num_gpus)
    arguments = with_training_defaults(arguments, target)
    settings = {
        "target": target.model,
        "--draft": draft.original and str(draft.original),
        "--method": draft.method,
        "--data": prompts.digest if prompts else None,
        "--held-out": job.held_out,
        "--max-tokens": job.max_tokens,
        "--temperature": job.temperature,
    }

    # With the engine in this process, features reach the trainer without a copy.
    with (
        workspace.claimed(settings),
        set_env_var("VLLM_ENABLE_V1_MULTIPROCESSING", "0"),
    ):
        if Progress.load(workspace.latest_weights).is_finished:
            print("Training has ended, so only measuring is left.", file=sys.stderr)
        else:
            _train(job, sizes.leave_room(arguments), draft, sizes, prompts, workspace)
        prompts = prompts or _own_prompts(job, workspace)
        progress = Progress.load(workspace.latest_weights)
        draft.write(workspace.candidate, load_file(workspace.best_weights))

        def measure(method: str, folder: Path, label: str) -> tuple[Acceptance, int]:
            spec = speculative_config(method, folder, draft.depth)
            return _measure(job, as_chains(arguments, spec), prompts, label)

        after, num_measured = measure(
            draft.method, workspace.candidate, "the trained draft"
        )
        before, method, is_trained = None, draft.method, True
        if draft.original and draft.original_method:
            before, _ = measure(draft.original_method, draft.original, "the original")
            if after.tokens_a_step <= before.tokens_a_step:
                draft_files.write_original(workspace.candidate, draft.original)
                method, is_trained = draft.original_method, False

        log = ReplyLog(workspace.replies)
        record = {
            "target": target.model,
            "target_dtype": str(target.dtype).removeprefix("torch."),
            "target_quantization": target.quantization,
            "draft": job.draft,
            "method": draft.method,
            "weights": "trained" if is_trained else "original",
            "speculative_config": speculative_config(
                method, job.out.resolve(), draft.depth
            ),
            "before": before and before.to_json(),
            "after": after.to_json(),
            "prompts": "the user's" if job.data else "the target's own",
            "prompts_sha256": prompts.digest,
            "num_held_out": num_measured,
            "num_replies": len(log),
            "num_reply_tokens": log.num_anchors + len(log),
            "max_tokens": job.max_tokens,
            "temperature": job.temperature,
            "seed": target.seed,
            "minutes": progress.minutes,
            "reply_seconds": round(log.seconds, 1),
            "learning_rate": progress.learning_rate,
            "best_step": Progress.load(workspace.best_weights).num_steps,
            "curve": progress.curve,
            "device": current_platform.get_device_name(),
            "num_gpus": num_gpus,
            "versions": {
                name: version(name)
                for name in ("vllm-burst", "vllm", "speculators", "torch")
            },
        }
        report.draw_curve(progress.curve, workspace.candidate / report.PLOT)
        workspace.finish(record)
    return record


def _train(
    job: Job,
    arguments: EngineArgs,
    draft: Draft,
    sizes: Sizes,
    prompts: Prompts | None,
    workspace: Workspace,
) -> None:
    print("Starting the target...", file=sys.stderr)
    arguments = engines.with_speculation(arguments, draft.taps.speculative_config)
    arguments.worker_extension_cls = WORKER_EXTENSION
    arguments.per_request_spec_decode_metrics = "none"
    arguments.disable_log_stats = True
    capture_all_decode_batches(arguments)
    with engines.running(arguments) as llm:
        answerer, seconds = Answerer(llm, job), 60 * job.minutes
        if prompts is None and not workspace.own_prompts.exists():
            _write_first_prompts(answerer, workspace.own_prompts)
        prompts = prompts or _own_prompts(job, workspace)
        context = llm.model_config.max_model_len
        log = ReplyLog(workspace.replies, context)
        validation_log = ReplyLog(workspace.validation_replies, context)
        replies.write_validation(answerer, prompts, validation_log)
        if not workspace.latest_weights.exists():
            replies.write_replies(answerer, prompts, log, REPLY_SHARE * seconds)
        if count := len(answerer.left_out):
            print(f"{count} requests were left out.", file=sys.stderr)
        device = torch.device(current_platform.device_type)
        source = FeatureSource(llm, draft.taps, device)
        devices: list[torch.device] = llm.collective_rpc("device_of_rank")
        with replicas_on(devices[: sizes.num_gpus]) as replicas:
            trainer = Trainer(
                job, draft, sizes, source, workspace, replicas, log, validation_log
            )
            trainer.train(max(seconds - log.seconds, seconds / 2))


def _write_first_prompts(answerer: Answerer, file: Path) -> None:
    """These are kept, so that a resumed run holds the same ones out."""
    print("The target is writing prompts...", file=sys.stderr)
    held_out = answerer.job.held_out or MAX_HELD_OUT
    count = 2 * (held_out + num_validation(held_out) + MIN_TRAINING_PROMPTS)
    rng = Random(answerer.llm.model_config.seed)
    written = write_prompts(answerer.llm, max(count, answerer.concurrency), rng)
    rows = (json.dumps({"messages": each.messages}) + "\n" for each in written)
    with replacing(file) as partial:
        partial.write_text("".join(rows))


def _users_prompts(job: Job, file: Path) -> Prompts:
    print(f"Reading {file}...", file=sys.stderr)
    bad_rows = BadRows(job.skip_bad_rows)
    requests = iter_requests(file, bad_rows.add)
    valid = bad_rows.without(requests, lambda request: request.sampling_params({}))
    prompts = Prompts.split(valid, job.held_out)
    if bad_rows.count:
        print(f"Bad rows that were skipped: {bad_rows.count}.", file=sys.stderr)
    return prompts


def _own_prompts(job: Job, workspace: Workspace) -> Prompts:
    requests = iter_requests(workspace.own_prompts)
    return Prompts.split(requests, job.held_out or MAX_HELD_OUT)


def _measure(
    job: Job, arguments: EngineArgs, prompts: Prompts, label: str
) -> tuple[Acceptance, int]:
    """Give the acceptance, and the number of held-out requests that were answered.

    Each has the same seed, whichever draft is measured. The engine's counters are read,
    because a reply that a stop string ends has no figures of its own.
    """
    print(f"Starting the target with {label}...", file=sys.stderr)
    limit = min(arguments.max_num_seqs or MEASURED_REQUESTS, MEASURED_REQUESTS)
    arguments = replace(arguments, max_num_seqs=limit, disable_log_stats=False)
    # Compiling would take minutes, and speed is not measured.
    if arguments.compilation_config.mode is None:
        arguments.compilation_config.mode = CompilationMode.NONE
    with engines.running(arguments) as llm:
        earlier = read_acceptance(llm)
        answers = Answerer(llm, job).answer(enumerate(prompts.held_out))
        count = sum(1 for _ in tqdm(answers, "Measuring", len(prompts.held_out)))
        total = read_acceptance(llm) - earlier
    if total.steps == 0:
        raise ValueError(
            "No held-out prompt got a reply to measure on. Check --max-model-len."
        )
    return total, count
