#!/bin/sh
# Serves SmolLM2 with the shipped draft. Arguments go to `vllm serve`.
# Ask it something with examples/client.py.
set -eu
# `make demo` installs into the checkout's .venv, which need not be activated.
PATH="$(dirname "$0")/../.venv/bin:$PATH"
# Without a GPU, idle threads that spin for long would stall a busy machine.
export GOMP_SPINCOUNT="${GOMP_SPINCOUNT:-1000}"
exec vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 \
    --speculative-config '{"method": "dflash", "model": "burst:dflash"}' "$@"
