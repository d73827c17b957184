#!/bin/sh
# Serves SmolLM2 with the shipped draft. Arguments go to `vllm serve`.
# Ask it something with examples/client.py.
set -eu
draft=$(python -c 'from vllm.model_executor.drafters.shipped import SHIPPED_DRAFTS
import json; print(json.dumps(str(SHIPPED_DRAFTS["dflash"])))')
exec vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 \
    --speculative-config "{\"method\":\"dflash\",\"model\":$draft,\"num_speculative_tokens\":7}" \
    "$@"
