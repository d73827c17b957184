"""Tells the model runner a request's `cache_salt`, which vLLM keeps from it."""

from dataclasses import dataclass

from vllm.v1.core.sched.output import NewRequestData


@dataclass(repr=False)  # vLLM's own leaves the salt out of logs.
class SaltedRequestData(NewRequestData):
    cache_salt: str | None = None
