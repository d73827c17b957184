"""Where the target's small-batch kernels were measured to beat the base's.

A figure is the most rows up to which ours won at every size that was timed: with the
CUDA kernels, and then with Triton's. Tests hold them to benchmarks/results/.
"""

from vllm import envs
from vllm.model_executor.kernels.burst import native
from vllm.platforms import current_platform

CARD = "NVIDIA H200"
# By outputs and depth.
LINEAR: dict[tuple[int, int], tuple[int, int]] = {}
# By format, experts a token, hidden size and width.
EXPERTS: dict[tuple[str, int, int, int], tuple[int, int]] = {}


def here(table: dict) -> dict[tuple, int]:
    """The shapes that win on this machine, and their most rows."""
    if envs.VLLM_BATCH_INVARIANT or not _is_on_card():
        return {}
    column = 0 if native.FILE.exists() else 1
    return {shape: rows[column] for shape, rows in table.items() if rows[column]}


def _is_on_card() -> bool:
    return current_platform.is_cuda() and current_platform.get_device_name() == CARD
