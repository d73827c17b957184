import sys

import pytest

from tests.support import run

COMMAND = """
import os
from vllm.entrypoints.burst.threads import restart_with_short_spin, torch
torch.set_num_threads(2)
with os.fdopen(os.dup(1), "w") as out:
    os.dup2(2, 1)
    restart_with_short_spin(out)
    print("the result", file=out)
"""


@pytest.mark.slow
def test_a_command_restarts_once_and_openmp_then_spins_briefly(tmp_path, monkeypatch):
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    (script := tmp_path / "command.py").write_text(COMMAND)
    result = run(sys.executable, script, OMP_DISPLAY_ENV="verbose")
    assert result.stdout == "the result\n", result.stderr
    assert "GOMP_SPINCOUNT = '1000'" in result.stderr
