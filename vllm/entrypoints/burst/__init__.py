"""The `vllm-burst` command, one module a subcommand."""
