"""The scheduler of an engine that has no draft model."""

from typing import Any

from vllm.v1.core.sched.burst.scheduler import BurstScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.spec_decode.burst.messages import extend
from vllm.v1.spec_decode.burst.salts import SaltedRequestData


class RetrievalScheduler(BurstScheduler):
    def __init__(self, *args: Any, **kwargs: Any):
        super().__init__(*args, **kwargs)
        # Some texts offer little to accept, and no draft is then at fault.
        self.collapse_watch.watching = False

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        step = super().schedule(throttle_prefills)
        for index, data in enumerate(requests := step.scheduled_new_reqs):
            if (salt := self.requests[data.req_id].cache_salt) is not None:
                requests[index] = extend(data, SaltedRequestData, cache_salt=salt)
        return step
