"""Generation over many prompts."""
