"""Programmatic dependent launch starts a kernel while the last one ends (Hopper on).

A draft pass is dozens of short kernels, and the gaps between them are time in which
no weight is read. Before `await_inputs`, a kernel may touch only what never changes.
"""

from functools import cache

import torch

from vllm.triton_utils import tl, triton


@cache
def can_overlap(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9


def overlap_options(device: torch.device) -> dict[str, bool]:
    """Returns the launch options of a kernel that has an OVERLAP argument."""
    if can_overlap(device):
        return {"OVERLAP": True, "launch_pdl": True}
    return {"OVERLAP": False}


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        tl.extra.cuda.gdc_wait()


@triton.jit
def start_next(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
