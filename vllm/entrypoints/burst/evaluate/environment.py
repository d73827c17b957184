"""Records what a run's figures depend on: the device, versions and engine flags."""

import os
from importlib.metadata import version

import cpuinfo

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.burst.chat_request import Json
from vllm.entrypoints.common.startup import (
    jsonify_non_default_args,
    redact_sensitive_args,
)
from vllm.platforms import current_platform

PACKAGES = "vllm-burst", "vllm", "torch", "triton"
# Each run has these in keys of its own.
OF_A_RUN = {"model", "speculative_config", "spec_method", "spec_model", "spec_tokens"}


def describe_host(arguments: EngineArgs, config: VllmConfig) -> Json:
    flags = jsonify_non_default_args(arguments, exclude=OF_A_RUN)
    return {
        "device": current_platform.get_device_name(),
        "num_devices": config.parallel_config.world_size_across_dp,
        # On a slow host, Python sets the pace of a step.
        "cpu": cpuinfo.get_cpu_info().get("brand_raw"),
        "num_cpus": len(os.sched_getaffinity(0)),
        "versions": {package: version(package) for package in PACKAGES},
        "engine_flags": redact_sensitive_args(flags),
    }
