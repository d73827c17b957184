"""The plan: what an engine gets, and why not more. resolve.py makes it, once."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from vllm.config.burst.options import Options

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig, VllmConfig

# The speculative config carries the result to every process under this name. It is
# an `EnginePlan`, or else a string that says why stock vLLM serves the engine.
RESULT = "burst_plan"


class State(NamedTuple):
    """What an engine gets for one option, and why it is off or lower than asked."""

    name: str
    value: str
    cause: str | None = None

    def __str__(self) -> str:
        since = f", since {self.cause}" if self.cause else ""
        return f"{self.name}: {self.value}{since}"


@dataclass(frozen=True)
class EnginePlan:
    options: Options
    # The user's `num_speculative_tokens`: the positions that the drafter predicts.
    depth: int
    # The most drafts that one request can have verified. vLLM is told this as its K.
    max_drafts: int
    # The most requests and tokens that the scheduler puts in one step.
    max_num_reqs: int
    max_num_tokens: int
    has_recurrent_layers: bool
    # By the name of an option: why it is off, or lower than the user asked.
    causes: Mapping[str, str]
    # True if the budget has raised vLLM's limit on the size of a CUDA graph.
    has_larger_graphs: bool = False

    @property
    def has_auto_budget(self) -> bool:
        return self.options.verify_budget == "auto"

    @property
    def num_lookahead_tokens(self) -> int:
        """Count what a request's draft passes cache: its newest token and each beam."""
        return 1 + (self.depth - 1) * self.options.draft_beams

    def set_vllm_k(self, spec: "SpeculativeConfig", num_drafts: int) -> None:
        """vLLM has one K, by which it sizes the verification of a request."""
        spec.num_speculative_tokens = num_drafts
        if self.has_auto_budget:
            # A schedule tells vLLM that K varies, so it does not pad requests to K.
            spec.num_speculative_tokens_per_batch_size = [(1, 1, num_drafts)]

    def describe(self, max_drafts: int, why_chains: str | None) -> list[State]:
        """Give the log's lines. The runner adds what it found in the target."""
        budget = f"{max_drafts} drafts a request"
        states = {
            "context_lookup": "on" if self.options.context_lookup else "off",
            "token_trees": "off" if why_chains else "on",
            "verify_budget": f"auto, 0 to {budget}" if self.has_auto_budget else budget,
        }
        beams = self.options.draft_beams
        if not why_chains and (beams > 1 or "draft_beams" in self.causes):
            states["draft_beams"] = str(beams)
        causes = {**self.causes, "token_trees": why_chains}
        return [State(name, value, causes.get(name)) for name, value in states.items()]


def find_plan(spec: "SpeculativeConfig | None") -> EnginePlan | None:
    """Return None if the engine does not speculate, or stock vLLM serves it."""
    result = getattr(spec, RESULT, None)
    return result if isinstance(result, EnginePlan) else None


def get_plan(spec: "SpeculativeConfig | None") -> EnginePlan:
    plan = find_plan(spec)
    assert plan is not None, "Stock vLLM serves this engine."
    return plan


def with_vllm_k(config: "VllmConfig", num_drafts: int) -> "VllmConfig":
    """Give a view of the config, for a part of vLLM that must see another K."""
    view = copy.copy(config)
    view.speculative_config = spec = copy.copy(config.speculative_config)
    assert spec is not None
    get_plan(spec).set_vllm_k(spec, num_drafts)
    return view


def why_stock(spec: "SpeculativeConfig | None") -> str | None:
    """Say why stock vLLM serves this speculating engine, or None if we do."""
    result = getattr(spec, RESULT, "the plugin is inactive, or VLLM_PLUGINS omits it")
    return result if isinstance(result, str) else None
