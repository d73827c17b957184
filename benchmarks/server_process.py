"""`vllm serve` on loopback, with vllm-burst active."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

from vllm.utils.network_utils import get_open_port

START_SECONDS = 600


@contextmanager
def serving(command, log, environment=None):
    """Gives the server's URL and process id. Its output goes to the file `log`."""
    port = get_open_port()
    with log.open("w") as file:
        server = subprocess.Popen(
            [*map(str, command), "--host=127.0.0.1", f"--port={port}"],
            env=environment,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + START_SECONDS
        while "Application startup complete" not in (text := log.read_text()):
            assert server.poll() is None and time.monotonic() < deadline, text[-4000:]
            time.sleep(0.5)
        assert " is active: " in text, text[-4000:]
        yield f"http://127.0.0.1:{port}", server.pid
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
