"""This module calls the CUDA kernels of csrc/, which only nvcc can have built."""

import ctypes
from functools import cache
from pathlib import Path

import torch

from vllm.logger import init_logger

FILE = Path(__file__).with_name("libburst.abi3.so")

logger = init_logger(__name__)


def open_library(file: Path) -> ctypes.CDLL:
    """The library's functions return null on success, and else an error message."""
    opened = ctypes.CDLL(str(file))
    opened.block_gemm.restype = opened.experts.restype = ctypes.c_char_p
    return opened


@cache
def library(device: torch.device) -> ctypes.CDLL | None:
    if device.type != "cuda" or not FILE.exists():
        return None
    opened = open_library(FILE)
    opened.check_card.restype = ctypes.c_char_p
    with torch.cuda.device(device):
        if error := opened.check_card():
            logger.warning("vllm-burst's CUDA kernels cannot run: %s.", error.decode())
            return None
    return opened


def fields(pointers: str, integers: str) -> list[tuple[str, type]]:
    """Returns the ctypes fields of a struct in csrc/, from space-separated names."""
    kinds = (pointers, ctypes.c_void_p), (integers, ctypes.c_int)
    return [(name, kind) for names, kind in kinds for name in names.split()]


def addresses(*tensors: torch.Tensor | None) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


def aligned(x: torch.Tensor) -> torch.Tensor:
    """Returns `x`, or a copy if some row does not start at a multiple of 16 bytes."""
    if x.stride(1) == 1 and (x.data_ptr() | x.stride(0) * x.itemsize) % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def launch(name: str, job: ctypes.Structure, device: torch.device) -> None:
    stream = (
        torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
    )
    run = getattr(library(device), name)
    if error := run(ctypes.byref(job), ctypes.c_void_p(stream)):
        raise RuntimeError(f"vllm-burst's {name} kernel failed: {error.decode()}.")
