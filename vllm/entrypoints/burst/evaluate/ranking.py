"""Names the fastest setup at each concurrency, if the measurements show one."""

from collections import defaultdict
from collections.abc import Sequence

from vllm.entrypoints.burst.chat_request import Json

# The passes of one engine do not show how far a second start of it would differ, so
# a smaller lead than this counts as none.
MIN_LEAD = 0.02
WINNER_KEYS = "concurrency", "speculative_config", "speedup", "engine", "setup"


def rank(runs: Sequence[Json]) -> tuple[list[Json], list[Json]]:
    """Give the winners, and for each concurrency that has none, the reason."""
    groups = defaultdict(list)
    for run in runs:
        groups[run["concurrency"]].append(run)
    winners, undecided = [], []
    for concurrency, rivals in groups.items():
        if len(rivals) < 2:
            continue
        fastest, *others = sorted(rivals, key=lambda run: -run["tokens_a_second"])
        if reason := _why_no_winner(fastest, others):
            undecided.append({"concurrency": concurrency, "reason": reason})
        else:
            winners.append({key: fastest[key] for key in WINNER_KEYS})
    return winners, undecided


def _why_no_winner(fastest: Json, others: Sequence[Json]) -> str | None:
    if fastest["replies"] < fastest["concurrency"]:
        return (
            f"{fastest['replies']} prompts cannot keep that many requests open. Give "
            "more prompts, or lower --concurrency"
        )
    if not all(run["spread"] for run in (fastest, *others)):
        return "one pass shows no spread. Raise --repeats"
    close = [run for run in others if not _beats(fastest, run)]
    if not close:
        return None
    tied = [fastest, *close]
    beaten = [run for run in others if all(_beats(each, run) for each in tied)]
    return f"{_names(tied)} are too close to tell apart" + (
        f". Each is faster than {_names(beaten)}" if beaten else ""
    )


def _beats(run: Json, other: Json) -> bool:
    return run["spread"]["min"] > other["spread"]["max"] * (1 + MIN_LEAD)


def _names(runs: Sequence[Json]) -> str:
    return " and ".join(f'"{run["setup"]}"' for run in runs)
