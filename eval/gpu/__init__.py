"""The timed parts of the GPU check."""
