"""What users set: the switch, and `speculator_options`. See docs/usage.md."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, StrictBool, ValidationError
from pydantic.dataclasses import dataclass

SWITCH = "VLLM_BURST"
# A node's ancestors are the bits of one signed 64-bit number, and the root has one.
MAX_DRAFTS = 62
FixedBudget = Annotated[int, Field(ge=1, le=MAX_DRAFTS, strict=True)]
NumBeams = Literal[4, 2, 1]
# The options under which each step verifies the draft's own chain, as stock does.
DRAFT_CHAINS = {"context_lookup": False, "token_trees": False, "verify_budget": None}


def is_enabled() -> bool:
    """Read the switch that gives stock behaviour in the same install."""
    value = os.environ.get(SWITCH, "").strip().lower()
    if value in ("", "1", "true", "on"):
        return True
    if value in ("0", "false", "off"):
        return False
    raise ValueError(f"{SWITCH} must be 0 or 1, not {os.environ[SWITCH]!r}.")


@dataclass(frozen=True, config=ConfigDict(extra="forbid"))
class Options:
    """In a plan, the first six hold what the engine gets, not what was asked."""

    draft_weights: Literal["auto", "fp8", "int8", "original"] = "auto"
    draft_head: Literal["auto", "shortlist", "full"] = "auto"
    context_lookup: StrictBool = True
    token_trees: StrictBool = True
    verify_budget: FixedBudget | Literal["auto"] | None = "auto"
    draft_beams: NumBeams = 4
    fuse_cache_writes: StrictBool = True
    draft_context: Annotated[int, Field(ge=64, strict=True)] | None = 4096
    time_steps: StrictBool = False
    # For the target's kernels, "auto" means the shapes in layers/burst/measured.py.
    small_batch_experts: StrictBool | Literal["auto"] = "auto"
    small_batch_linear: StrictBool | Literal["auto"] = "auto"
    linear_crossover: Annotated[int, Field(ge=1, le=64, strict=True)] = 16

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        try:
            return cls(**given)
        except ValidationError as error:
            first = error.errors()[0]
            name, problem = first["loc"][0], first["msg"]
            if name not in cls.__annotations__:
                problem = f"The options are {', '.join(cls.__annotations__)}"
            raise ValueError(
                f"speculator_options cannot have {name}={first['input']!r}. {problem}."
            ) from None
