"""Every source of guesses."""
