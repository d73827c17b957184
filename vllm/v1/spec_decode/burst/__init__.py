"""What the scheduler and the model runner both need to know."""
