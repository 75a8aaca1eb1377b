"""Benchmarks and tools. Run each from the project's folder, as `python -m eval.FOLDER.NAME`."""
