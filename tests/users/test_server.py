"""`vllm serve`, started by the example and asked by the real OpenAI client."""

import asyncio
import json
import re
import sys

import pytest
from openai import OpenAI

from benchmarks import soak
from benchmarks.server_process import serving
from benchmarks.soak_requests import KINDS
from tests.support import DEVICE, ROOT, run, user_environment

pytestmark = pytest.mark.usefixtures("downloaded_smollm2")
SHARED_CARD = "--gpu-memory-utilization=0.05", "--kv-cache-memory-bytes=1G"
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "log"


@pytest.fixture(scope="module")
def server(log):
    flags = *soak.FLAGS, *soak.SMALL_CACHE, "--per-request-spec-decode-metrics=summary"
    # Many CPUs multiply in bf16 several times more slowly.
    flags += ("--dtype=float32",) if DEVICE.type == "cpu" else SHARED_CARD
    with serving([ROOT / "examples/serve.sh", *flags], log, user_environment()) as live:
        yield live


@pytest.fixture
def url(server):
    return server[0]


def ask(url, **options):
    client = OpenAI(base_url=f"{url}/v1", api_key="unused")
    return client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": QUESTION}],
        **options,
    )


def accepted_tokens(url):
    return soak.metric(url, "spec_decode_num_accepted_tokens_total")


def test_one_log_line_says_what_is_active(url, log):
    [line] = re.findall(r"vllm-burst \S* ?is .*", log.read_text())
    assert "is active: DFlash drafter (7 greedy drafts a step), standard" in line


def test_answers_whole_and_streamed_and_counts_accepted_tokens(url):
    before = accepted_tokens(url)
    whole = ask(url, temperature=0, max_tokens=128).choices[0].message.content
    assert "Paris" in whole
    streamed = run(sys.executable, "examples/client.py", QUESTION, f"--url={url}/v1")
    assert streamed.stdout == whole + "\n", streamed.stderr
    assert accepted_tokens(url) > before


def test_a_seed_repeats_a_sampled_answer(url):
    options = dict(temperature=1.5, top_p=0.95, max_tokens=10)
    a, b, c = (ask(url, seed=seed, **options).choices[0].message for seed in (1, 1, 2))
    assert a.content == b.content != c.content


def test_eval_counts_what_the_server_counts(url, tmp_path):
    rows = [
        dict(question="What is 2 + 2?", answer=4, category="sums"),
        dict(question=QUESTION, answer=-7, category="places"),
    ]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    before = accepted_tokens(url)
    flags = f"--url={url}", "--max-tokens=16", "--concurrency=2", "--json"
    flags += "--warm-ups=1", "--repeats=1"
    result = run("vllm-burst", "eval", file, *flags, "--out", tmp_path)
    assert result.returncode == 0, result.stderr
    [figures] = json.loads(result.stdout)["runs"]
    assert "Paris" in (tmp_path / "replies.jsonl").read_text()
    assert figures["invalid"] == 0.5
    assert figures["acceptance_by_category"].keys() == {"sums", "places"}
    steps, length = (figures["acceptance"][key] for key in ("steps", "tokens_a_step"))
    # The warm-up answers the same prompts, and is left out.
    assert 2 * round(steps * (length - 1)) == accepted_tokens(url) - before > 0


def test_vllms_own_benchmark_reports_acceptance(url):
    sizes = "--num-prompts=2", "--random-input-len=8", "--random-output-len=8"
    result = run("vllm", "bench", "serve", f"--base-url={url}", *sizes)
    assert re.search(r"Successful requests: +2\b", result.stdout), result.stderr
    assert "Acceptance length" in result.stdout


def test_holds_under_mixed_load(server, log):
    rounds = 1 if DEVICE.type == "cpu" else 8  # Only a GPU's budget varies.
    # In so few requests the allocators have not yet settled.
    load = soak.soak(
        *server, 2 * len(KINDS), len(KINDS), most_growth=0.25, rounds=rounds
    )
    _, problems = asyncio.run(load)
    assert problems == []
    assert "vllm-burst doctor" not in log.read_text()
