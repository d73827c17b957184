"""What a user can change to remove a cause that the plan names."""

# The key is a part of a cause. A cause that lies in the model itself has no entry.
REMEDIES = {
    "VLLM_BATCH_INVARIANT": "unset VLLM_BATCH_INVARIANT",
    "VLLM_BURST is off": "unset VLLM_BURST",
    "context parallelism": "set both context-parallel sizes to 1",
    "watermarking": "leave out --watermark-config",
    "trace replay": "leave out --enable-trace-replay",
    "load_format is": "leave out --load-format",
    "speculator_options says so": "leave the option out of speculator_options",
    "draft_sample_method is": 'set "draft_sample_method" to "greedy"',
    "rejection_sample_method is": 'set "rejection_sample_method" to "standard"',
    "enable_adaptive_verification": 'leave out "enable_adaptive_verification"',
    "num_speculative_tokens is above": 'lower "num_speculative_tokens"',
    "num_speculative_tokens_per_batch_size": (
        'leave out "num_speculative_tokens_per_batch_size"'
    ),
    "use_replayssm": "leave out --use-replayssm",
    "rounded at random": "leave out --enable-mamba-cache-stochastic-rounding",
    "kv_sharing_fast_prefill": "leave out --kv-sharing-fast-prefill",
    "pipeline parallelism": "use --tensor-parallel-size in its place",
    "microbatches": "leave out --enable-dbo and --ubatch-size",
    "sharded by batch": "pass --no-enable-batch-sharded-sampling",
    "verify_budget leaves": 'raise "verify_budget", or lower "num_speculative_tokens"',
    "data-parallel ranks": "use --tensor-parallel-size in place of data parallelism",
    "LoRA is on": 'set a number as "verify_budget" in speculator_options',
    "scheduler is the user's": 'set a number as "verify_budget" in speculator_options',
    "need a verify_budget": 'set a number as "verify_budget" in speculator_options',
    "max_num_batched_tokens": "raise --max-num-batched-tokens",
    "long_prefill_token_threshold": "raise --long-prefill-token-threshold",
    "max_model_len": "raise --max-model-len",
    "attention backend is": (
        "leave out --attention-backend, or pass TRITON_ATTN, or TRITON_MLA for latent "
        "attention"
    ),
    "cudagraph_mode is FULL": "leave cudagraph_mode out of --compilation-config",
    "fused with quantization": "leave fuse_attn_quant out of --compilation-config",
    "monokernel": "leave out --monokernel",
    " cache": "pass --kv-cache-dtype auto or fp8",
}


def find_remedy(cause: str | None) -> str | None:
    return next((how for part, how in REMEDIES.items() if part in (cause or "")), None)
