"""Where the target's small-batch kernels were measured to beat vLLM's.

A figure is the most rows up to which ours won at every size that was timed: with the
CUDA kernels, and then with Triton's. Tests hold them to benchmarks/results/.
"""

from vllm.model_executor.kernels.burst import native
from vllm.platforms import current_platform

CARD = "NVIDIA H200"
# In an engine a kernel gains less than by itself, so a narrower win does not count.
MARGIN = 1.1
# The key is a weight's output and input size.
LINEAR = {
    (12288, 2048): (16, 0),
    (9216, 2048): (16, 0),
    (2048, 4096): (32, 32),
    (1024, 2048): (64, 64),
    (2048, 512): (32, 32),
    (1536, 4096): (32, 32),
    (8192, 1024): (16, 0),
    (4096, 2048): (16, 16),
    (1024, 4096): (64, 64),
    (3392, 6144): (16, 16),
    (6144, 2048): (16, 0),
}
# The key is the format, the experts a token, and the hidden and intermediate size.
EXPERTS = {
    ("MXFP4_FOR_FP8", 6, 4096, 1024): (6, 2),
    ("MXFP4", 8, 6144, 256): (8, 8),
    ("NVFP4", 8, 2048, 512): (8, 6),
    ("FP8_BLOCKS", 8, 2048, 512): (8, 0),
}


def winning_shapes(table: dict) -> dict[tuple, int]:
    """Give the shapes that win on this machine, with the most rows of each."""
    if not _is_on_card():
        return {}
    column = 0 if native.FILE.exists() else 1
    return {shape: rows[column] for shape, rows in table.items() if rows[column]}


def _is_on_card() -> bool:
    return current_platform.is_cuda() and current_platform.get_device_name() == CARD
