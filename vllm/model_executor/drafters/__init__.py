"""Draft models: a checkpoint description, one backbone, and heads on it."""
