import json
from decimal import Decimal
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from vllm.entrypoints.burst.evaluate import tasks
from vllm.entrypoints.burst.evaluate.tasks import given_answer, load_task
from vllm.entrypoints.burst.prompt_file import BadRows


def write(file, *rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def problems(*numbers):
    return [dict(question=f"q{n}", answer=f"So.\n#### {n:,}") for n in numbers]


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A folder that is served in place of GSM8K's repository."""
    (folder := tmp_path / "source").mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(tasks, "GSM8K_SOURCE", url)
        monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        ("3 + 4 = 7\n#### 7\nAnd 9 more", "7"),
        ("It costs $1,250.50.", "1250.5"),
        ("It fell to -$4", "-4"),
        ("That is 10-3", "3"),
        ("Either 1,2 or 3,45", "45"),
        ("18.00 #### unknown", "18"),
        ("I cannot say.", None),
    ],
)
def test_the_number_in_a_reply(reply, number):
    assert given_answer(reply) == (number and Decimal(number))


def test_gsm8k_takes_its_shots_from_the_split_beside_it(tmp_path, source):
    write(tmp_path / "my_train.jsonl", *problems(1, 2, 3))
    test = write(tmp_path / "my_test.jsonl", *problems(4000))
    task = load_task("GSM8K", test, 2, None, None)
    assert task.answers == [4000] and not task.prompts[0].chat
    assert task.prompts[0].text == (
        "Question: q1\nAnswer: So.\n#### 1\n\nQuestion: q2\nAnswer: So.\n#### 2\n\n"
        "Question: q4000\nAnswer:"
    )
    with pytest.raises(ValueError, match=r"--shots is 5, but .* has 3"):
        load_task("gsm8k", test, 5, None, None)


def test_gsm8k_is_downloaded_once(source):
    file = write(source / "test.jsonl", *problems(5, 6))
    with pytest.raises(ValueError, match=r"Cannot download .*train.* --shot-data"):
        load_task("gsm8k", None, 1, None, None)
    file.unlink()
    write(source / "train.jsonl", *problems(1))
    assert load_task("gsm8k", None, 1, None, None).answers == [5, 6]


def test_a_question_with_no_number_is_named(tmp_path):
    file = write(tmp_path / "a.jsonl", *problems(1), dict(question="q", answer="six"))
    with pytest.raises(ValueError, match="line 2: 'answer' must be a number"):
        load_task("gsm8k", file, 0, None, None)
    assert load_task(str(file), None, 0, None, None).answers is None


def test_speed_bench_must_have_been_prepared(tmp_path):
    rows = [dict(turns=["Hello"], category="qa"), dict(turns=[tasks.SPEED_BENCH_GAP])]
    with pytest.raises(ValueError, match="with --data"):
        load_task("speed-bench", None, 0, None, None)
    write(tmp_path / "qualitative.jsonl", *rows)
    with pytest.raises(ValueError, match="line 2 is a placeholder"):
        load_task("speed-bench", tmp_path, 0, None, None)
    write(tmp_path / "qualitative.jsonl", rows[0])
    [prompt] = load_task("speed-bench", tmp_path, 0, None, None).prompts
    assert (prompt.text, prompt.category) == ("Hello", "qa")


def test_speed_bench_as_nvidias_script_writes_it(tmp_path):
    turns = [{"role": "user", "content": text} for text in ("Hello", "And then?")]
    for name, row in {
        "speed_bench_qualitative_benchmark.jsonl": dict(
            responses_create_params=dict(input=turns)
        ),
        "qualitative.jsonl": dict(messages=turns, category="qa"),
    }.items():
        write(tmp_path / name, row)
        [prompt] = load_task("speed-bench", tmp_path, 0, None, None).prompts
        assert name in prompt.place
        assert (prompt.messages, prompt.num_unsent_turns) == (turns[:1], 1)


def test_bad_rows_are_skipped_only_when_asked(tmp_path, capsys):
    file = write(tmp_path / "a.jsonl", dict(conversations=[]), *problems(1, 2, 3, 4))
    with pytest.raises(ValueError, match=r"line 1: .* --skip-bad-rows"):
        load_task(str(file), None, 0, None, 2)
    task = load_task(str(file), None, 0, None, 2, BadRows(True))
    assert (task.answers, task.num_skipped_rows) == ([1, 3], 1)
    assert capsys.readouterr().err.count("line 1") == 1
