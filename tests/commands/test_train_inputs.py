"""What `vllm-burst train` refuses before it starts an engine, and what it keeps."""

import json
import sys
from dataclasses import replace
from random import Random

import pytest

from tests.support import tiny, training
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.burst import engines
from vllm.entrypoints.burst.chat_request import ChatRequest
from vllm.entrypoints.burst.main import main
from vllm.entrypoints.burst.train import prompts
from vllm.entrypoints.burst.train.job import Job
from vllm.entrypoints.burst.train.pipeline import _users_prompts, make_draft
from vllm.entrypoints.burst.train.prompts import Prompts
from vllm.entrypoints.burst.train.reply_log import Reply, ReplyLog
from vllm.entrypoints.burst.train.workspace import Workspace
from vllm.platforms.interface import UnspecifiedPlatform


@pytest.fixture
def refused(target, draft, tmp_path, monkeypatch):
    """Checks that a change to a good job is refused, and that no file is touched."""
    monkeypatch.setattr(engines, "running", lambda _: pytest.fail("An engine started."))
    data = training.write_requests(tmp_path / "requests.jsonl", 30)
    job = Job(tmp_path / "out", 1, 8, data, draft)

    def check(message, flags=None, **changes):
        before = sorted(tmp_path.rglob("*"))
        with pytest.raises(ValueError, match=message):
            make_draft(replace(job, **changes), EngineArgs(target, **flags or {}))
        assert sorted(tmp_path.rglob("*")) == before

    return check


def test_bad_data(refused, tmp_path):
    few = training.write_requests(tmp_path / "few.jsonl", 10)
    few.write_text(few.read_text() * 5)
    refused("There are 10 different prompts, and training needs at least 24", data=few)
    refused("training needs at least 56, since 40 are held out", held_out=20)
    bad = training.write_requests(tmp_path / "bad.jsonl", 30)
    bad.write_text(bad.read_text() + "{oops\n")
    refused(r"bad\.jsonl, line 31.* --skip-bad-rows", data=bad)
    hot = training.write_requests(tmp_path / "hot.jsonl", 30, top_p=2)
    refused(r"hot\.jsonl, line 1: top_p must be", data=hot)
    refused("--max-tokens must be at least 2", max_tokens=1)


def test_bad_rows_can_be_skipped(tmp_path, capsys):
    file = training.write_requests(tmp_path / "a.jsonl", 30)
    file.write_text(file.read_text() + '{oops\n{"prompt": "a", "top_p": 2}\n')
    split = _users_prompts(Job(tmp_path, 1, 8, skip_bad_rows=True), file)
    assert len(split.held_out + split.validation + split.training) == 30
    assert "Bad rows that were skipped: 2." in capsys.readouterr().err


def test_bad_drafts(refused, target, tmp_path):
    refused("trained for this target", draft="burst:dflash")
    refused("is not a folder", draft=str(tmp_path / "absent"))
    refused("is no DFlash, DFlash2, DSpark or EAGLE-3 draft", draft=target)
    refused("--method is eagle3, but --draft is dflash", method="eagle3")
    second = tiny.save_dflash2(tmp_path / "second")
    refused("only add its head to a DFlash draft", draft=second, method="dspark")
    tiny.rewrite(second, lambda t: {k: v for k, v in t.items() if k != "fc.weight"})
    refused(r"lacks fc\.weight", draft=second)
    tiny.edit(second, {"quantization_config": {"quant_method": "fp8"}})
    refused("is quantized", draft=second)
    refused("Name the draft with --draft", {"spec_model": second})


def test_another_platform(refused, monkeypatch):
    monkeypatch.setattr("vllm.platforms.current_platform", UnspecifiedPlatform())
    refused("cannot run here, since it has no kernels for UnspecifiedPlatform")


def test_engines_that_give_no_features(refused):
    refused("--tensor-parallel-size", {"pipeline_parallel_size": 2})
    refused("--tensor-parallel-size", {"data_parallel_size": 2})


def test_more_gpus_than_the_target_has_here(refused):
    refused("--draft-gpus is 2, but the most is 1", draft_gpus=2)


def test_nothing_is_overwritten(refused, draft, tmp_path):
    (tmp_path / "link").symlink_to(draft)
    refused("would write into --draft", out=tmp_path / "link")
    refused("would write into --draft", out=tmp_path / "link/tuned")
    refused("is a file", out=tmp_path / "requests.jsonl")
    refused("is not empty", out=tmp_path)
    (tmp_path / "training.json").write_text("{}")
    refused("holds a finished draft", out=tmp_path)


def test_a_run_that_ends_meanwhile_is_not_overwritten(tmp_path):
    late = Workspace(tmp_path, None)
    (tmp_path / "training.json").write_text("{}")
    with pytest.raises(ValueError, match="holds a finished draft"), late.claimed({}):
        pass


def test_a_shorter_context_leaves_out_the_replies_that_pass_it(tmp_path):
    short, long = Reply([1], [2, 3]), Reply([1], [2, 3, 4])
    log = ReplyLog(file := tmp_path / "replies.jsonl")
    log.add(0, 1, long), log.add(1, 2, short)
    log = ReplyLog(file, 3)
    assert ([*log.shuffled(Random(0))], log.num_anchors) == ([short], 1)
    assert len(ReplyLog(file)) == 2


def test_without_speculators(monkeypatch, capfd):
    monkeypatch.setitem(sys.modules, "speculators", None)
    words = "vllm-burst train model --out folder --verbose"
    monkeypatch.setattr(sys, "argv", words.split())
    with pytest.raises(ValueError, match="its `train` extra"):
        main()


def test_only_the_same_run_resumes(tmp_path):
    def attempt(max_tokens, work=lambda workspace: None):
        workspace = Workspace(tmp_path, None)
        with workspace.claimed({"--max-tokens": max_tokens}):
            work(workspace)
            raise KeyboardInterrupt

    def write_a_reply(workspace):
        ReplyLog(workspace.replies).add(0, 1.0, Reply([1], [2, 3]))
        with pytest.raises(ValueError, match="Another run is training"):
            attempt(8)

    for arguments in [(4,), (8, write_a_reply), (8,)]:  # The first leaves no work.
        with pytest.raises(KeyboardInterrupt):
            attempt(*arguments)
    with pytest.raises(ValueError, match="unfinished run with another --max-tokens"):
        attempt(4)
    assert len(ReplyLog(tmp_path / "unfinished/replies.jsonl")) == 1
    assert (tmp_path / "unfinished").stat().st_mode & 0o077 == 0


def test_a_reply_that_was_cut_short_is_written_again(tmp_path):
    replies = [Reply([1], [n, n], 0.7, 20, 0.9) for n in range(3)]
    log = ReplyLog(file := tmp_path / "replies.jsonl")
    for index, reply in enumerate(replies):
        log.add(index, index + 0.5, reply)
    file.write_bytes(file.read_bytes()[:-9])
    log = ReplyLog(file)
    assert (log.answered, log.seconds) == ({0, 1}, 1.5)
    log.add(2, 3, replies[2])
    log.add(3, 4, Reply([1], [2]))  # It has nothing to draft.
    assert sorted(log.shuffled(Random(0)), key=lambda each: each.tokens) == replies


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_PROMPTS", 100), ("MAX_PROMPT_BYTES", 5000)]
)
def test_a_large_file_is_sampled_evenly(monkeypatch, limit, value):
    monkeypatch.setattr(prompts, limit, value)
    requests = [ChatRequest.from_text("", json.dumps(n)) for n in range(2000)]
    split = Prompts.split(iter(requests * 2), None)
    kept = [int(r.text) for r in split.held_out + split.validation + split.training]
    assert 80 < len(set(kept)) == len(kept) < 120
    assert {number // 400 for number in kept} == set(range(5))
    assert Prompts.split(reversed(requests), None) == split
    sampled = [replace(each, sampling={"temperature": 0.5}) for each in requests]
    assert Prompts.split(sampled, None).digest != split.digest
