"""These are the verifier's Triton kernels. `launch` runs the stages in order."""
