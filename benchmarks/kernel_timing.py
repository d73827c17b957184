"""What the benchmarks of the target's kernels share."""

from unittest.mock import patch

import torch
from torch.nn.functional import cosine_similarity

from vllm.model_executor.kernels.burst import native


def cosine(result, exact):
    pair = (each.double().flatten() for each in (result, exact))
    return round(cosine_similarity(*pair, 0).item(), 7)


def without_cuda():
    """As in an install with no compiler."""
    return patch.object(native, "library", lambda device: None)


def require_cuda(parser):
    if not (torch.cuda.is_available() and native.library(torch.device("cuda", 0))):
        parser.error("This needs a GPU, and an install that was made with nvcc.")
