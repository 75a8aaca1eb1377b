"""Every difference between the supported transformers releases."""

import dataclasses

from transformers.generation.utils import GenerateDecoderOnlyOutput

_OUTPUT_FIELDS = {field.name for field in dataclasses.fields(GenerateDecoderOnlyOutput)}

#: What `forward`, `generate` and their outputs call the key-value cache.
CACHE_ARGUMENT = "cache" if "cache" in _OUTPUT_FIELDS else "past_key_values"

#: The names under which users pass a cache, whichever release they wrote for.
CACHE_ALIASES = ("cache", "past_key_values")
