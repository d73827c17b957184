import os

import torch

# Kernels run compiled on a GPU, and in Triton's interpreter without one.
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# A folder may stand in for the hub, on a machine with no network.
SMOLLM2 = os.environ.get("SMOLLM2", "HuggingFaceTB/SmolLM2-135M-Instruct")


def relative_error(ours, expected):
    ours, expected = ours.double().cpu(), expected.double().cpu()
    return float((ours - expected).norm() / expected.norm())
