"""What int8 weights and budgets lose."""
