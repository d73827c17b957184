"""A user's own scheduler, and a worker with a model runner of its own."""

from tests.support import DEVICE
from tests.support.probe import Probe
from vllm.v1.core.sched.scheduler import Scheduler

if DEVICE.type == "cpu":
    from vllm.platforms.portable.worker import PortableWorker as Worker
else:
    from vllm.v1.worker.gpu_worker import Worker

from vllm.v1.worker.gpu.model_runner import GPUModelRunner


class CountingScheduler(Scheduler):
    steps = 0

    def schedule(self, *args, **named):
        self.steps += 1
        return super().schedule(*args, **named)


class CountingRunner(GPUModelRunner):
    steps = 0

    def sample(self, *args):
        self.steps += 1
        return super().sample(*args)


class OwnWorker(Worker, Probe):
    def _make_model_runner(self):
        return CountingRunner(self.vllm_config, self.device)
