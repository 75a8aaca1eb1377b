"""Every difference between the supported transformers releases."""

import dataclasses
import sys

from transformers import Cache
from transformers.generation.utils import GenerateDecoderOnlyOutput

_OUTPUT_FIELDS = {field.name for field in dataclasses.fields(GenerateDecoderOnlyOutput)}

#: What `forward`, `generate` and their outputs call the key-value cache.
CACHE_ARGUMENT = "cache" if "cache" in _OUTPUT_FIELDS else "past_key_values"

#: The names under which users pass a cache, whichever release they wrote for.
CACHE_ALIASES = ("cache", "past_key_values")

#: Whether recurrent layers can keep past states, and static layers can be cropped.
RECORDS_STATES = hasattr(Cache, "get_recurrent_states_to_keep")

#: Whether a sliding layer that records its past can take a second pass before it is cropped.
READS_ON_UNCROPPED = RECORDS_STATES


def record_past(cache: Cache) -> None:
    """Have sliding and recurrent layers keep what a rollback needs."""
    limit = {"recurrent_states_to_keep": sys.maxsize} if RECORDS_STATES else {}
    cache.activate_past_recording(**limit)
