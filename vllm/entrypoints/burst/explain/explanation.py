"""Makes an engine's config as `vllm serve` would, and reads our plan from it."""

from dataclasses import dataclass, field
from typing import Any

from vllm.config.burst.methods import BurstConfig, BurstRetrievalConfig
from vllm.config.burst.plan import State, find_plan, why_stock
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.burst.explain.cards import assume, find_card
from vllm.entrypoints.burst.explain.layers import why_layers_need_chains
from vllm.entrypoints.burst.explain.measurements import Measurement, nearest_measurement
from vllm.entrypoints.burst.explain.remedies import find_remedy
from vllm.plugins.burst import why_inactive
from vllm.usage.usage_lib import UsageContext

# No layout of ranks is refused for want of devices.
NUM_DEVICES = 1024


def _with_remedy(line: str, cause: str | None) -> str:
    remedy = find_remedy(cause)
    return f"{line}\n    To change that, {remedy}." if remedy else line


@dataclass
class Explanation:
    target: str
    card: str
    why_stock: str | None = None
    drafter: str | None = None
    depth: int | None = None
    states: list[State] = field(default_factory=list)
    measurement: Measurement | None = None

    def __str__(self) -> str:
        engine = f"{self.target} on {self.card}"
        if cause := self.why_stock:
            return _with_remedy(f"{engine}: stock vLLM serves, since {cause}.", cause)
        lines = [_with_remedy(f"  {state}", state.cause) for state in self.states]
        title = f"{engine}: vllm-burst serves, with {self.drafter} and K={self.depth}."
        return "\n".join([title, *lines, str(self.measurement)])

    def to_json(self) -> dict[str, Any]:
        states = {
            name: {"value": value, "cause": cause, "remedy": find_remedy(cause)}
            for name, value, cause in self.states
        }
        measurement = self.measurement and self.measurement._asdict()
        return vars(self) | {"states": states, "measurement": measurement}


def explain(flags: EngineArgs, card_name: str | None, concurrency: int) -> Explanation:
    card = find_card(card_name)
    if flags.load_format == "auto":  # A draft's folder then needs only its config.
        flags.load_format = "dummy"
    with assume(card, NUM_DEVICES):
        config = flags.create_engine_config(UsageContext.OPENAI_API_SERVER)
    if (spec := config.speculative_config) is None:
        raise ValueError("There is nothing to explain without --speculative-config.")
    if (plan := find_plan(spec)) is None:
        return Explanation(flags.model, card.name, why_inactive() or why_stock(spec))
    method = spec.speculator_config
    assert isinstance(method, BurstConfig)
    why_chains = plan.causes.get("token_trees") or why_layers_need_chains(config)
    max_drafts = plan.depth if why_chains and plan.has_auto_budget else plan.max_drafts
    states = plan.describe(max_drafts, why_chains)
    if not isinstance(method, BurstRetrievalConfig):
        formats = "draft_weights", "draft_head"
        states[:0] = [State(name, getattr(plan.options, name)) for name in formats]
    return Explanation(
        flags.model,
        card.name,
        drafter=method.label,
        depth=plan.depth,
        states=states,
        measurement=nearest_measurement(config, card, not why_chains, concurrency),
    )
