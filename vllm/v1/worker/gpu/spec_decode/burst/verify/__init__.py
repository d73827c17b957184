"""The verifier alone decides the output. docs/verifier.md has the algorithm."""

from vllm.model_executor.kernels.burst import by_device
from vllm.v1.worker.gpu.spec_decode.burst.verify import reference
from vllm.v1.worker.gpu.spec_decode.burst.verify.inputs import (
    MAX_CANDIDATES,
    Batch,
    BatchKinds,
    Proposals,
    SamplingTensors,
    Verdict,
    VerifyConfig,
)
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels import launch
from vllm.v1.worker.gpu.spec_decode.burst.verify.kernels.launch import warm_up

__all__ = [
    "MAX_CANDIDATES",
    "Batch",
    "BatchKinds",
    "Proposals",
    "SamplingTensors",
    "Verdict",
    "VerifyConfig",
    "sample_drafts",
    "verify",
    "warm_up",
]

verify = by_device(launch.verify, reference.verify)
sample_drafts = by_device(launch.sample_drafts, reference.sample_drafts)
