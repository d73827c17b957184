"""Draws a verdict from the measurements, and words it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm.entrypoints.burst.acceptance import Acceptance
from vllm.entrypoints.burst.doctor import BUILT_IN, YOURS
from vllm.entrypoints.burst.doctor.suspects import Suspect

# The share of first drafts that a draft worth its cost gets right.
USEFUL = 0.4
# The engine may lose this share of the reference's drafts, and a few more, to rounding.
ROUNDING, FEW_A_STEP = 0.15, 0.05
ENGINE, REFERENCE, FIXED = "engine", "reference", "reference, fixed"
FINDINGS = {
    "healthy": "The draft works with this target.",
    "engine": "The engine and the reference disagree on the same weights and config, "
    "so the fault is in how the engine runs them. Try again without a quantized KV "
    "cache or draft, with --enforce-eager, and with another --attention-backend.",
    "config": "The draft was not trained the way that its checkpoint says.",
    "workload": "The draft works on the built-in prompts but not on yours. It is wired "
    "right, and was trained for other text: another language, task or thinking mode.",
    "target": "Few drafts are accepted, in the reference too, and no usual mistake in "
    "the config explains it. The draft was probably made for another target. If it is "
    "a specialist, give prompts of its kind with --data.",
    "unknown": "Few drafts are accepted. Without the reference, the cause is unknown.",
}

# By set of prompts, and then by who drafted.
Measurements = Mapping[str, Mapping[str, Acceptance]]


def is_useful(acceptance: Acceptance) -> bool:
    return acceptance.by_position[0] >= USEFUL


def _disagree(engine: Acceptance, reference: Acceptance) -> bool:
    low, high = sorted(side.tokens_a_step - 1 for side in (engine, reference))
    return high - low > ROUNDING * high + FEW_A_STEP


def _verdict(measured: Measurements) -> str:
    sets, usual = measured.values(), measured[BUILT_IN]
    if any(FIXED in each for each in sets):
        return "config"
    if REFERENCE in usual and any(_disagree(s[ENGINE], s[REFERENCE]) for s in sets):
        return "engine"
    if is_useful(measured.get(YOURS, usual)[ENGINE]):
        return "healthy"
    if is_useful(usual[ENGINE]):
        return "workload"
    return "target" if REFERENCE in usual else "unknown"


@dataclass(frozen=True)
class Diagnosis:
    verdict: str
    finding: str
    measured: Measurements = field(default_factory=dict)
    faults: Sequence[Suspect] = ()
    notes: Sequence[str] = ()

    @classmethod
    def of(
        cls, measured: Measurements, faults: Sequence[Suspect], notes: Sequence[str]
    ) -> "Diagnosis":
        verdict = _verdict(measured)
        return cls(verdict, FINDINGS[verdict], measured, faults, notes)

    def to_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "finding": self.finding,
            "fixes": [
                {"fault": fault.name, "config": fault.edits, "advice": fault.advice}
                for fault in self.faults
            ],
            "acceptance": {
                name: {who: result.to_json() for who, result in results.items()}
                for name, results in self.measured.items()
            },
            "notes": self.notes,
        }

    def __str__(self) -> str:
        lines = []
        for name, results in self.measured.items():
            lines.append(f"{name.capitalize():<20}Tokens a step  Accepted by position")
            for who, result in results.items():
                shares = " ".join(f"{share:4.0%}" for share in result.by_position)
                lines.append(f"  {who:<18}{result.tokens_a_step:13.2f} {shares}")
            lines.append("")
        lines += [*self.notes, f"Verdict: {self.verdict}. {self.finding}"]
        lines += [f"  Wrong {fault.name}. {fault.advice}" for fault in self.faults]
        return "\n".join(lines)
