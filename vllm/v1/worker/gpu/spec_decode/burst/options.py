"""What `speculator_options` can hold. docs/usage.md describes each."""

from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import ConfigDict, Field, StrictBool, ValidationError
from pydantic.dataclasses import dataclass

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig

# A tree's ancestors are the bits of one signed 64-bit number.
MOST_DRAFTS = 62
FixedBudget = Annotated[int, Field(ge=1, le=MOST_DRAFTS, strict=True)]
# The options under which each step verifies the draft's own chain, as stock does.
DRAFT_CHAINS = {"context_lookup": False, "token_trees": False, "verify_budget": None}


@dataclass(frozen=True, config=ConfigDict(extra="forbid"))
class Options:
    # Without a GPU, "auto" is "original" and "full", which are the fast ones there.
    draft_weights: Literal["auto", "fp8", "int8", "original"] = "auto"
    draft_head: Literal["auto", "shortlist", "full"] = "auto"
    fuse_cache_writes: StrictBool = True
    draft_context: Annotated[int, Field(ge=64, strict=True)] | None = 4096
    time_steps: StrictBool = False
    # The target's kernels. "auto" is where plugins/burst/measured.py says they win.
    small_batch_experts: StrictBool | Literal["auto"] = "auto"
    small_batch_linear: StrictBool | Literal["auto"] = "auto"
    linear_crossover: Annotated[int, Field(ge=1, le=64, strict=True)] = 16
    # Where the user leaves these three out, plugins/burst/defaults.py fills them in.
    context_lookup: StrictBool = False
    token_trees: StrictBool = False
    verify_budget: FixedBudget | Literal["auto"] | None = None
    # Not the user's. The base knows only one number, so under a budget it is told
    # that, and `num_speculative_tokens` is kept here.
    draft_depth: int | None = None

    @classmethod
    def of(cls, spec: "SpeculativeConfig") -> Self:
        try:
            return cls(**spec.speculator_options or {})
        except ValidationError as error:
            first = error.errors()[0]
            name, problem = first["loc"][0], first["msg"]
            if name not in cls.__annotations__:
                known = [each for each in cls.__annotations__ if each != "draft_depth"]
                problem = f"The options are {', '.join(known)}"
            raise ValueError(
                f"speculator_options cannot have {name}={first['input']!r}. {problem}."
            ) from None
