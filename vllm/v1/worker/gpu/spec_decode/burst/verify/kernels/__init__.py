"""The verifier in Triton. `launch` runs the stages in order."""
