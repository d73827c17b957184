"""How `train` sizes its steps, and how it keeps the engine busy."""

from types import SimpleNamespace

import pytest

from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.burst.train import waves
from vllm.entrypoints.burst.train.sizing import Sizes, capture_all_decode_batches
from vllm.outputs import RequestOutput


class Engine:
    """Request n ends after 1 + n % 40 steps."""

    def __init__(self):
        self.left, self.loads, self.num_prefill_steps, self.has_new = {}, [], 0, False

    def add(self, number):
        self.left[number], self.has_new = 1 + number % 40, True

    def step(self):
        self.num_prefill_steps += self.has_new
        self.loads.append(len(self.left))
        after = {number: left - 1 for number, left in self.left.items()}
        self.left, self.has_new = {n: left for n, left in after.items() if left}, False
        return [
            RequestOutput(str(number), None, [], None, [], finished=left == 0)
            for number, left in after.items()
        ]


def serve(monkeypatch, concurrency, count):
    monkeypatch.setattr(waves, "concurrency_of", lambda llm: concurrency)
    llm = SimpleNamespace(llm_engine=(engine := Engine()))
    outputs = waves.run_in_waves(llm, map(engine.add, range(count)))
    assert sorted(int(each.request_id) for each in outputs) == [*range(count)]
    assert max(engine.loads) == concurrency
    return engine


def test_most_steps_of_a_nearly_full_engine_only_decode(monkeypatch):
    engine = serve(monkeypatch, 128, 2000)
    assert min(engine.loads[:-40]) > 128 * 7 / 8
    assert engine.num_prefill_steps < 0.4 * len(engine.loads)


def test_an_engine_of_one_request_answers_all(monkeypatch):
    assert serve(monkeypatch, 1, 5).num_prefill_steps == 5


@pytest.mark.parametrize(
    "num_gpus, most, reply_tokens, wanted",
    [
        (1, 4096, 5_000, 1024),
        (1, 4096, 512_000, 2000),
        (1, 4096, 9_000_000, 4096),
        (1, 200, 9_000_000, 200),
        (4, 1024, 5_000, 512),
    ],
)
def test_a_step_grows_with_the_replies(num_gpus, most, reply_tokens, wanted):
    assert Sizes(num_gpus, most, 1).for_replies(reply_tokens).step_anchors == wanted


@pytest.mark.parametrize(
    "flags, wanted",
    [({}, 1024), ({"max_num_seqs": 32}, 32), ({"cudagraph_capture_sizes": [8]}, None)],
)
def test_every_decode_has_a_graph_unless_the_user_chose_sizes(target, flags, wanted):
    arguments = EngineArgs(target, **flags)
    capture_all_decode_batches(arguments)
    assert arguments.compilation_config.max_decode_cudagraph_capture_requests == wanted
