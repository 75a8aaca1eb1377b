"""A reader for each family of models, which describes a model as it is now to the core."""
