"""What users ask for, and the plan that says what an engine gets."""
