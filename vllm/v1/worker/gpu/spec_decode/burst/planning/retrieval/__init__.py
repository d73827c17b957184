"""Plans trees with no draft model, from matches and from the target's own scores."""
