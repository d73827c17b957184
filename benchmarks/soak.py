"""Puts a server of our own on loopback under mixed load, and checks that it holds."""

import argparse
import asyncio
import json
import random
import re
import sys
import tempfile
from pathlib import Path
from urllib.request import urlopen

import psutil
from openai import AsyncOpenAI

from benchmarks.report import Report
from benchmarks.server_process import serving
from benchmarks.soak_requests import KINDS, Asker
from vllm.entrypoints.burst.option_types import positive
from vllm.model_executor.drafters.shipped import (
    SHIPPED_DRAFTS,
    SHIPPED_TARGET,
    shipped_config,
)

CONTEXT, BLOCK = 512, 16
# One request at the length limit takes most of the cache, so others are preempted.
SMALL_CACHE = (
    *("--max-model-len", CONTEXT, "--block-size", BLOCK),
    *("--num-gpu-blocks-override", 5 * CONTEXT // BLOCK // 4),
)
# The requests call tools and ask for JSON.
FLAGS = (
    *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
    # Or a model this small may write blanks until its reply is cut off.
    "--structured-outputs-config",
    '{"backend": "xgrammar", "disable_any_whitespace": true}',
)
HUNG_SECONDS = 300
MOST_GROWTH, MOST_FALL = 0.03, 0.05


def metric(url, name):
    with urlopen(f"{url}/metrics") as response:
        text = response.read().decode()
    values = re.findall(rf"^vllm:{name}{{.*}} (\S+)$", text, re.MULTILINE)
    assert values, f"The server has no metric {name}."
    return sum(map(float, values))


def resident_mib(pid):
    server = psutil.Process(pid)
    processes = server, *server.children(recursive=True)
    return sum(process.memory_info().rss for process in processes) / 2**20


async def tokens_a_step(url, asker, rounds=1):
    """On the same greedy prompts each time, with the server to themselves.

    A budget now and then tries a step with no drafts, so the best round counts. vLLM's
    count of drafted steps leaves such a step out, and would flatter its round.
    """
    names = "generation_tokens_total", "spec_decode_num_accepted_tokens_total"
    await drained(url)
    rates = []
    for _ in range(rounds):
        before = [metric(url, name) for name in names]
        await asker.fixed_questions()
        tokens, accepted = (
            metric(url, n) - b for n, b in zip(names, before, strict=True)
        )
        rates.append(tokens / (tokens - accepted))
    return max(rates)


async def drained(url):
    """A dropped stream must not go on running."""
    async with asyncio.timeout(HUNG_SECONDS):
        while any(metric(url, f"num_requests_{s}") for s in ("running", "waiting")):
            await asyncio.sleep(0.2)


async def load(asker, numbers, concurrency):
    """The failures."""
    failures, waiting = [], iter(numbers)

    async def user():
        for number in waiting:
            kind = KINDS[number % len(KINDS)]
            try:
                async with asyncio.timeout(HUNG_SECONDS):
                    await kind(asker, random.Random(number))
            except Exception as error:
                failures.append(f"request {number}, {kind.__name__}: {error!r}")

    await asyncio.gather(*(user() for _ in range(concurrency)))
    return failures


async def soak(
    url, pid, requests, concurrency, most_growth=MOST_GROWTH, rounds=1, preempts=True
):
    """The figures at the start and at the end, and what went wrong."""
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0) as client:
        [model] = (await client.models.list()).data
        asker = Asker(client, model.id, model.max_model_len)
        acceptance, memory, failures = [await tokens_a_step(url, asker, rounds)], [], []
        # Caches and allocators fill during the first half.
        for half in range(requests // 2), range(requests // 2, requests):
            failures += await load(asker, half, concurrency)
            await drained(url)
            memory.append(resident_mib(pid))
        acceptance.append(await tokens_a_step(url, asker, rounds))
    preemptions = int(metric(url, "num_preemptions_total"))
    # It may rise, since the budget goes on learning what a larger tree costs.
    fall = 1 - acceptance[1] / acceptance[0]
    checks = {
        "Nothing was preempted.": preemptions > 0 or not preempts,
        "Cache blocks were not freed.": metric(url, "kv_cache_usage_perc") == 0,
        f"Memory grew: {memory} MiB.": memory[1] < memory[0] * (1 + most_growth),
        f"Acceptance fell: {acceptance}.": fall < MOST_FALL,
    }
    figures = dict(acceptance=acceptance, memory=memory, preemptions=preemptions)
    return figures | {"failed": len(failures)}, [
        *failures,
        *(problem for problem, passed in checks.items() if not passed),
    ]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to `vllm serve`."
    )
    parser.add_argument("--requests", type=positive, default=5000)
    parser.add_argument("--concurrency", type=positive, default=16)
    parser.add_argument("--target", default=SHIPPED_TARGET)
    parser.add_argument("--method", choices=list(SHIPPED_DRAFTS), default="dflash")
    parser.add_argument("--sampled-drafts", action="store_true")
    parser.add_argument(
        "--default-cache",
        action="store_true",
        help="keep vLLM's own context length and cache, in which nothing is preempted",
    )
    args, flags = parser.parse_known_args()
    flags = flags if args.default_cache else [*SMALL_CACHE, *flags]
    spec = shipped_config(args.method)
    if args.sampled_drafts:
        spec["draft_sample_method"] = "probabilistic"
    command = "vllm", "serve", args.target, "--speculative-config", json.dumps(spec)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with serving([*command, *FLAGS, *flags], log) as (url, pid):
            try:
                figures, problems = asyncio.run(
                    soak(
                        url,
                        pid,
                        args.requests,
                        args.concurrency,
                        rounds=8,
                        preempts=not args.default_cache,
                    )
                )
            except Exception:
                print(log.read_text()[-8000:], file=sys.stderr)
                raise
    report = Report(
        "soak-default-cache" if args.default_cache else "soak", module="soak"
    )
    report.add(
        "acceptance, first and last",
        *figures["acceptance"],
        "tokens a step",
        more_is_better=True,
        requests=args.requests,
        failed=figures["failed"],
        preemptions=figures["preemptions"],
    )
    report.add("host memory, halfway and last", *figures["memory"], "MiB")
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
