"""The sources of guesses: a draft model, n-gram lookup, or a user's candidate generator."""
