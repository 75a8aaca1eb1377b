"""How much memory hf_ahsd takes."""
