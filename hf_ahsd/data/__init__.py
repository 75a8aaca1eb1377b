"""Users' files: reading prompts, and keeping results safe while a long run goes on."""
