"""These kernels serve drafters and quantized targets. Each has a PyTorch reference."""
