"""`vllm serve`, started by the example and asked by the real OpenAI client."""

import os
import re
import signal
import subprocess
import sys
import time
from urllib.request import urlopen

import pytest
from openai import OpenAI

from tests.support import ROOT, run, user_environment
from vllm.utils.network_utils import get_open_port

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "log"


@pytest.fixture(scope="module")
def url(log):
    port = get_open_port()
    with log.open("w") as file:
        server = subprocess.Popen(
            [ROOT / "examples/serve.sh", f"--port={port}"],
            env=user_environment(),
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 400
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None, log.read_text()[-4000:]
            assert time.monotonic() < deadline
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def ask(url, **options):
    client = OpenAI(base_url=f"{url}/v1", api_key="unused")
    return client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": QUESTION}],
        **options,
    )


def accepted_tokens(url):
    with urlopen(f"{url}/metrics") as response:
        text = response.read().decode()
    pattern = r"^vllm:spec_decode_num_accepted_tokens_total\S* (\S+)"
    return float(re.search(pattern, text, re.MULTILINE)[1])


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
