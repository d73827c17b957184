"""Looks among the suspects for those that restore a draft's acceptance."""

from collections.abc import Sequence
from statistics import fmean, stdev

from tqdm import tqdm

from vllm.entrypoints.burst.doctor.recording import Recording
from vllm.entrypoints.burst.doctor.replay import Replay, Wiring
from vllm.entrypoints.burst.doctor.suspects import Suspect, Suspects

MOST_FAULTS = 3
# Blocks of each reply to judge by, and how many suspects go on to the next round.
ROUNDS = ((3, 4), (24, 1))
# A fix must add this share to the accepted drafts, and this many standard errors.
# Neighbouring blocks overlap, so the errors are understated and the bar is high.
LEAST_GAIN, LEAST_ERRORS = 0.05, 4


def find_faults(
    replay: Replay, suspects: Suspects, wiring: Wiring, recordings: Sequence[Recording]
) -> list[Suspect]:
    """Each one's wiring has it and all those before it undone."""

    def accepted(wiring: Wiring) -> list[int]:
        return [n for each in recordings for n in replay.accepted(wiring, each)]

    found: list[Suspect] = []
    before = accepted(wiring)
    while len(found) < MOST_FAULTS:
        done = {fault.name for fault in found}
        field = [each for each in suspects.of(wiring) if each.name not in done]
        for blocks, kept in ROUNDS:
            scores = [
                replay.closeness(suspect.wiring, recordings, blocks)
                for suspect in tqdm(field, "Trying usual mistakes", unit="edit")
            ]
            order = sorted(range(len(field)), key=lambda index: -scores[index])
            field = [field[index] for index in order[:kept]]
        after = accepted(field[0].wiring)
        if not is_clear_gain(before, after):
            break
        found.append(field[0])
        wiring, before = field[0].wiring, after
    return found


def is_clear_gain(before: Sequence[int], after: Sequence[int]) -> bool:
    gains = [b - a for a, b in zip(before, after, strict=True)]
    if len(gains) < 2:
        return False
    error = stdev(gains) / len(gains) ** 0.5
    return fmean(gains) > max(LEAST_GAIN * fmean(before), LEAST_ERRORS * error)
