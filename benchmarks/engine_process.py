"""An engine in a process of its own, so that several start at once and take turns."""

import multiprocessing
import os
import time
from functools import partial

from vllm import LLM

# The classes that must be live: stock's, and then ours.
VERIFIERS = {"RejectionSampler"}, {"BurstRejectionSampler", "LearningRejectionSampler"}
SPECULATORS = {
    "dflash": ("DFlashSpeculator", "BlockSpeculator"),
    "dflash2": ("DFlash2Speculator", "PathSpeculator"),
    "draft_model": ("StandaloneARSpeculator", "BurstStandaloneSpeculator"),
    "dspark": ("DSparkSpeculator", "PathSpeculator"),
    "embedded dspark": ("DSparkSpeculator", "EmbeddedDSparkSpeculator"),
    "eagle": ("EagleSpeculator", "BurstEagleSpeculator"),
    "eagle3": ("EagleSpeculator", "BurstEagleSpeculator"),
    "ngram": ("NgramGPUSpeculator", "RetrievalSpeculator"),
    "suffix": ("SuffixSpeculator", "RetrievalSpeculator"),
    "mtp": ("MTPSpeculator", "BurstMTPSpeculator"),
}
TIMED = "load_model", "propose", "capture"


def runner_of(llm):
    return llm.llm_engine.model_executor.driver_worker.worker.model_runner


def _time_speculator(seconds):
    """Adds up the speculator's calls: loading, compiling and capturing, at first."""
    from vllm.v1.worker.gpu import model_runner

    def timed(call):
        def run(*args, **named):
            began = time.monotonic()
            result = call(*args, **named)
            seconds.append(time.monotonic() - began)
            return result

        return run

    def build(*args, real=model_runner.init_speculator, **named):
        speculator = timed(real)(*args, **named)
        for name in filter(partial(hasattr, speculator), TIMED):
            setattr(speculator, name, timed(getattr(speculator, name)))
        return speculator

    model_runner.init_speculator = build


def _serve(pipe, ours, target, drafter, prepare, options):
    os.environ.update(VLLM_BURST=str(int(ours)), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    began, seconds = time.monotonic(), []
    _time_speculator(seconds)
    if prepare:
        prepare()
    # The cache has a fixed size, so an engine need not find most of the card free.
    llm = LLM(target, gpu_memory_utilization=0.05, **options)
    runner = runner_of(llm)
    llm.start_up = time.monotonic() - began, sum(seconds)
    live = type(runner.speculator).__name__, type(runner.rejection_sampler).__name__
    if drafter:
        for name in TIMED:
            vars(runner.speculator).pop(name, None)
        assert live[0] == SPECULATORS[drafter][ours] and live[1] in VERIFIERS[ours], (
            live
        )
    else:
        assert runner.speculator is None, live
    while True:
        try:
            function, args = pipe.recv()
        except EOFError:  # The benchmark is over.
            return
        pipe.send(function(llm, *args))


class EngineProcess:
    def __init__(self, ours, target, drafter="dflash", prepare=None, **options):
        """`prepare` is called in the new process, before the engine starts."""
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        arguments = theirs, ours, target, drafter, prepare, options
        self.process = context.Process(target=_serve, args=arguments, daemon=True)
        self.process.start()
        theirs.close()  # So that `result` raises if the process dies.

    def close(self):
        self.process.terminate()
        self.process.join()

    def submit(self, function, *args):
        """Start `function(llm, *args)` there."""
        self.pipe.send((function, args))

    def result(self):
        """Raises EOFError if the engine failed, after it has printed why."""
        return self.pipe.recv()

    def call(self, function, *args):
        self.submit(function, *args)
        return self.result()
