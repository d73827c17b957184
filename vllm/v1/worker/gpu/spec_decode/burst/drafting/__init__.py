"""The speculators, which run a drafter and hand its scores to the planner."""
