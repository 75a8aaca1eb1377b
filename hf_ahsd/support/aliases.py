"""Names for the kinds of dictionary whose values have no fixed type."""

from collections.abc import Mapping
from typing import Any

#: Keyword arguments, such as those of `generate` or of a model's `forward`.
Arguments = Mapping[str, Any]
#: The same, for code that may change them.
Keywords = dict[str, Any]

#: An object as JSON holds it.
Json = dict[str, Any]
