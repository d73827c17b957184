import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
# Kernels run compiled on a GPU, and in Triton's interpreter without one.
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# A folder may stand in for the hub, on a machine with no network.
SMOLLM2 = os.environ.get("SMOLLM2", "HuggingFaceTB/SmolLM2-135M-Instruct")


def relative_error(ours, expected):
    ours, expected = ours.double().cpu(), expected.double().cpu()
    return float((ours - expected).norm() / expected.norm())


def run(*command, cwd=ROOT, **variables):
    """Runs a program as a user would, and returns its result whatever its status."""
    return subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        env=user_environment() | variables,
        capture_output=True,
        text=True,
        timeout=600,
    )


def user_environment():
    """Without what the tests and the portable platform have set in this process."""
    ours = ["TRITON_INTERPRET", "VLLM_ENABLE_V1_MULTIPROCESSING"]
    ours += ["CUDA_VISIBLE_DEVICES"] if DEVICE.type == "cpu" else []
    variables = {name: value for name, value in os.environ.items() if name not in ours}
    return variables | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
