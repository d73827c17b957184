"""Keeps OpenMP's idle threads from spinning, which a busy machine cannot afford.

By default a thread that finishes its share of an operation spins for milliseconds. If
the thread that it waits for has lost its core to another program, each of a step's
hundreds of operations takes that long.
"""

import os
import sys
from typing import TextIO

import torch

SHORT_SPIN = {"GOMP_SPINCOUNT": "1000"}


def restart_with_short_spin(out: TextIO) -> None:
    """Run this command again in place, with `out` as its standard output.

    OpenMP reads its settings as it loads. Importing `vllm` loads it, before any module
    of this package has run.
    """
    is_chosen = any(name in os.environ for name in (*SHORT_SPIN, "OMP_WAIT_POLICY"))
    is_own_process = sys.orig_argv[1:] == sys.argv
    if is_own_process and not is_chosen and torch.get_num_threads() > 1:
        os.dup2(out.fileno(), 1)
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | SHORT_SPIN)
