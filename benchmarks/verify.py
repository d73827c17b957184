"""Time the whole rejection sampler call, stock's and ours, on a GPU."""

import argparse
import time
from itertools import product
from statistics import mean, median

import torch

from benchmarks.report import Report
from benchmarks.sampler_rig import Rig, model_like_logits
from vllm import SamplingParams

SAMPLINGS = {
    "greedy": dict(temperature=0),
    "temperature": dict(temperature=1.0),
    "top-k and top-p": dict(temperature=0.7, top_k=20, top_p=0.95),
    "top-p": dict(temperature=1.0, top_p=0.95),
    "min-p": dict(temperature=1.0, min_p=0.05),
}
# Whether the drafts are sampled, and `rejection_sample_method`.
METHODS = {
    "greedy drafts": (False, "standard"),
    "sampled drafts": (True, "standard"),
    "sampled drafts, block": (True, "block"),
}
# About 7 ms, in which the host queues a whole call.
HEAD_START_CYCLES = 12_000_000


class Clock:
    """A clock times the device from a cold L2 cache, with the host running ahead."""

    def __init__(self, repeats):
        self.repeats = repeats
        self.ballast = torch.ones(1 << 26, device="cuda")

    def time(self, call, prepare=lambda step: None):
        """Returns the median device and host microseconds, and the calls' results."""
        spans, host, results = [], [], []
        for step in range(self.repeats + 1):
            prepare(step)
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            self.ballast.sum()
            torch.cuda._sleep(HEAD_START_CYCLES)  # noqa: SLF001
            start.record()
            began = time.perf_counter()
            results.append(call())
            host.append(time.perf_counter() - began)
            end.record()
            host_was_late = start.query()
            end.synchronize()
            spans += [] if host_was_late else [start.elapsed_time(end)]
        return 1e3 * median(spans), 1e6 * median(host[1:]), results

    def bytes_per_microsecond(self):
        source = torch.ones(1 << 29, device="cuda")
        return source.nbytes / self.time(source.sum)[0]


def cases(flat, count):
    """Yields (name, each request's parameters, method). Each has its own seed."""
    for (sampling, fields), method in product(SAMPLINGS.items(), METHODS):
        if sampling == "greedy" and method != "greedy drafts":
            continue
        if flat and METHODS[method][1] == "block":
            continue
        params = [SamplingParams(seed=seed, **fields) for seed in range(count)]
        yield f"{sampling}, {method}", params, METHODS[method]
        if (sampling, method, count, flat) == (
            "top-k and top-p",
            "greedy drafts",
            64,
            False,
        ):
            first = SamplingParams(seed=0, repetition_penalty=1.1, **fields)
            name = f"{sampling}, {method}, one request with a penalty"
            yield name, [first, *params[1:]], METHODS[method]


def measure(clock, rig, logits):
    device, host, outputs = clock.time(lambda: rig.verify(logits), rig.draft)
    return device, host, mean(o.num_sampled.float().mean().item() for o in outputs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocab", type=int, nargs="+", default=[151_936, 248_320])
    parser.add_argument("--drafts", type=int, nargs="+", default=[7, 15])
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    report, clock = Report("verify"), Clock(args.repeats)
    bandwidth, device = clock.bytes_per_microsecond(), torch.device("cuda")

    for flat, vocab, depth, count in product(
        (False, True), args.vocab, args.drafts, args.batch
    ):
        if flat and (vocab, depth) != (args.vocab[0], args.drafts[-1]):
            continue
        logits, guess = model_like_logits(count, depth, vocab, device, flat)
        shape = f"{'flat' if flat else 'peaked'}, V={vocab}, K={depth}, B={count}"
        for name, params, method in cases(flat, count):
            rigs = [Rig(ours, guess, params, *method) for ours in (False, True)]
            times, hosts, lengths = zip(
                *(measure(clock, rig, logits) for rig in rigs), strict=True
            )
            report.add(
                f"{shape}, {name}",
                *times,
                "us",
                floor=logits.nbytes / bandwidth,
                host_us=[round(host) for host in hosts],
                tokens_a_step=[round(length, 2) for length in lengths],
            )
        if not flat and count == args.batch[-1]:
            rigs = [Rig(ours, guess, params, True) for ours in (False, True)]
            sizes = (rig.draft_bytes / 2**20 for rig in rigs)
            report.add(f"{shape}, memory for draft probabilities", *sizes, "MiB")


if __name__ == "__main__":
    main()
