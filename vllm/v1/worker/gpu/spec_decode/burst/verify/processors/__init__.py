"""Applies logits processors to a tree, where a node's history is its ancestors."""
