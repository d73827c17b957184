"""Speculators and the verifier, for the V2 model runner."""
