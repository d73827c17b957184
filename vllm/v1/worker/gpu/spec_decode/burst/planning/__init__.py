"""Turns candidate tokens into the chains and trees that the target verifies."""
