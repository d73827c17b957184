"""An engine in a process of its own, so that several start at once and take turns."""

import multiprocessing
import os

from vllm import LLM

LIVE = {
    False: ("DFlashSpeculator", "RejectionSampler"),
    True: ("BlockSpeculator", "BurstRejectionSampler"),
}


def runner_of(llm):
    return llm.llm_engine.model_executor.driver_worker.worker.model_runner


def _serve(pipe, ours, target, options):
    os.environ.update(VLLM_BURST=str(int(ours)), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    # The cache has a fixed size, so an engine need not find most of the card free.
    llm = LLM(target, gpu_memory_utilization=0.05, **options)
    runner = runner_of(llm)
    live = type(runner.speculator).__name__, type(runner.rejection_sampler).__name__
    assert live == LIVE[ours], live
    while True:
        try:
            function, args = pipe.recv()
        except EOFError:  # The benchmark is over.
            return
        pipe.send(function(llm, *args))


class EngineProcess:
    def __init__(self, ours, target, **options):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        arguments = theirs, ours, target, options
        context.Process(target=_serve, args=arguments, daemon=True).start()

    def submit(self, function, *args):
        """Start `function(llm, *args)` there."""
        self.pipe.send((function, args))

    def result(self):
        """Raises EOFError if the engine failed, after it has printed why."""
        return self.pipe.recv()

    def call(self, function, *args):
        self.submit(function, *args)
        return self.result()
