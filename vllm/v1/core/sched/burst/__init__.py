"""The scheduler, and the budget that sizes its steps."""
