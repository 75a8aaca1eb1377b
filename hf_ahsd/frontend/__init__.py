"""The routes in: `generate`, `enable` and bulk runs, which make requests for the engine."""
