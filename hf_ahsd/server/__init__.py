"""An OpenAI-compatible server over one enabled model. It needs the `serve` extra."""
