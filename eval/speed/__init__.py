"""How fast hf_ahsd runs, against transformers and other runtimes."""
