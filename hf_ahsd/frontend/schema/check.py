"""Finds what xgrammar would pass over in a JSON schema, or would not survive."""

import itertools
import math
import re
import urllib.parse
from collections.abc import Iterator
from typing import Any

import regex

from hf_ahsd.frontend.schema.strings import PATTERN_PARTS

Schema = dict[str, Any]

_DEEPEST = 64  # of schemas, and of a pattern's groups
_LARGEST_MULTIPLE = 100
_MATCH_SECONDS = 0.1
_MOST_REPEATS, _MOST_IN_PATTERNS, _MOST_OPTIONAL = 10_000, 2000, 400
_NEVER_ENFORCED = (
    *("not", "if", "contains", "uniqueItems", "dependencies", "dependentRequired"),
    *("dependentSchemas", "additionalItems", "$dynamicRef", "$recursiveRef"),
)
#: Each of these is followed in place of all that stands beside it.
_ALONE = ("$ref", "allOf", "anyOf", "oneOf", "enum", "const")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_NEED_A_TYPE = (
    *_BOUNDS,
    *_COUNTS,
    "multipleOf",
    "pattern",
    "required",
    "patternProperties",
    "propertyNames",
)
_CONSTRAINTS = (
    *_ALONE,
    *_NEED_A_TYPE,
    "properties",
    "additionalProperties",
    "items",
    "prefixItems",
)
_RIVALS = (
    *itertools.product(("minLength", "maxLength"), ("pattern", "format")),
    *itertools.product(("multipleOf",), _BOUNDS),
    *itertools.product(("propertyNames",), ("properties", "patternProperties")),
    ("pattern", "format"),
)
_ONE_SCHEMA = (
    "items",
    "additionalProperties",
    "propertyNames",
    "unevaluatedItems",
    "unevaluatedProperties",
)
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def check_schema(root: Schema) -> None:
    """Raises ValueError with the name of a keyword that would not be enforced."""
    for schema in all_schemas(root):
        _check_keywords(schema, root)
        for pattern in _patterns(schema):
            _repeats(pattern)
        _check_key_patterns(schema)
        _check_range(schema)


def check_size(root: Schema) -> None:
    """Raises ValueError if the grammar could take more than a few seconds to compile."""
    optional_pairs = repeats = 0
    for schema in all_schemas(root):
        for name in _COUNTS:
            if schema.get(name, 0) > _MOST_REPEATS:
                raise ValueError(f"`{name}` may be {_MOST_REPEATS} at most")
        optional = len(schema.get("properties", ())) - len(set(schema.get("required", ())))
        is_counted = "minProperties" in schema or "maxProperties" in schema
        optional_pairs += optional ** (3 if is_counted else 2)
        repeats += sum(_repeats(pattern) + len(pattern) // 2 for pattern in _patterns(schema))
    if optional_pairs > _MOST_OPTIONAL**2:
        raise ValueError("too many `properties` are optional")
    if repeats > _MOST_IN_PATTERNS:
        raise ValueError("a `pattern` is too long, or asks for too many repeats")


def _patterns(schema: Schema) -> list[str]:
    return [schema.get("pattern", ""), *schema.get("patternProperties", ())]


def all_schemas(root: Schema) -> Iterator[Schema]:
    seen, level = {id(root)}, [root]
    for _ in range(_DEEPEST):
        yield from level
        inner = {id(each): each for schema in level for each in _inner(schema, root)}
        if not (level := [each for key, each in inner.items() if key not in seen]):
            return
        seen |= inner.keys()
    raise ValueError(f"it is nested more than {_DEEPEST} deep")


def _inner(schema: Schema, root: Schema) -> Iterator[Schema]:
    found = [schema.get(name) for name in _ONE_SCHEMA]
    found += [each for name in _LISTS for each in schema.get(name, ())]
    found += [
        each
        for name in ("properties", "patternProperties")
        for each in schema.get(name, {}).values()
    ]
    found += [referenced(schema["$ref"], root)] if "$ref" in schema else []
    return (each for each in found if isinstance(each, dict))


def _check_keywords(schema: Schema, root: Schema) -> None:
    def refuse(keyword: str, circumstance: str = "") -> None:
        raise ValueError(f"`{keyword}` cannot be enforced{circumstance}")

    for name in _NEVER_ENFORCED:
        if name in schema and (schema[name] is not False or name in ("not", "if", "contains")):
            refuse(name)
    present = [name for name in _CONSTRAINTS if name in schema]
    if present[1:] and present[0] in _ALONE and not _is_const_of_its_enum(schema, present):
        refuse(present[1], f" beside `{present[0]}`")
    for name, rival in _RIVALS:
        if name in schema and rival in schema:
            refuse(name, f" beside `{rival}`")
    if "type" not in schema and "properties" not in schema:
        for name in set(present).intersection(_NEED_A_TYPE):
            refuse(name, " without `type`")
    if present and present[0] in _ALONE:
        _check_choices(schema, root, present[0])
    if missing := set(schema.get("required", ())).difference(schema.get("properties", ())):
        refuse("required", f" for {min(missing)!r}, which is not among `properties`")
    has_free_keys = "properties" not in schema or schema.get("additionalProperties")
    if schema.get("minProperties", 0) > len(schema.get("required", ())) + 1:
        if has_free_keys or "patternProperties" in schema:
            refuse("minProperties", " for keys that are not declared, since they may repeat")
    if "multipleOf" in schema:
        if schema.get("type") != "integer" or schema["multipleOf"] not in range(
            1, _LARGEST_MULTIPLE + 1
        ):
            refuse("multipleOf", f" but for integers, and up to {_LARGEST_MULTIPLE}")


def _check_key_patterns(schema: Schema) -> None:
    """The grammar gives a key one schema, so no two that differ may apply to it."""
    patterned = schema.get("patternProperties", {})
    for one, other in itertools.combinations(patterned, 2):
        shorter, longer = sorted(map(_literal_start, (one, other)), key=len)
        if longer.startswith(shorter) and patterned[one] != patterned[other]:
            raise ValueError("`patternProperties` cannot be enforced if its patterns may overlap")
    for pattern, name in itertools.product(patterned, schema.get("properties", ())):
        try:
            matches = regex.search(pattern, name, timeout=_MATCH_SECONDS)
        except (regex.error, TimeoutError) as error:
            raise ValueError(f"`patternProperties` cannot be enforced with {pattern}") from error
        if matches and patterned[pattern] != schema["properties"][name]:
            raise ValueError(f"`patternProperties` cannot be enforced for the property {name!r}")


def _literal_start(pattern: str) -> str:
    found = re.match(r"\^([\w-]*)(?![*?{])", pattern)
    return found[1] if found and "|" not in pattern else ""


def _check_range(schema: Schema) -> None:
    """Numbers between bounds are written with six decimals at most."""
    low = max((schema[name] for name in _BOUNDS[::2] if name in schema), default=-math.inf)
    high = min((schema[name] for name in _BOUNDS[1::2] if name in schema), default=math.inf)
    is_one_number = low == high == round(low, 6) and not schema.keys() & set(_BOUNDS[2:])
    if high - low < 2e-6 and not is_one_number:
        raise ValueError("`minimum` and `maximum` cannot be enforced if they are so close")


def _is_const_of_its_enum(schema: Schema, present: list[str]) -> bool:
    """Whether it is a literal as some releases of pydantic write one."""
    return present == ["enum", "const"] and schema["const"] in schema["enum"]


def _check_choices(schema: Schema, root: Schema, keyword: str) -> None:
    if keyword not in ("$ref", "const") and not schema[keyword]:
        raise ValueError(f"`{keyword}` is empty, so nothing fits")
    if keyword == "allOf" and len(schema[keyword]) > 1:
        raise ValueError("`allOf` cannot be enforced for more than one schema")
    types = {kind for each in _alternatives(schema, root) for kind in _types(each)}
    if "type" in schema and not types <= _types({"type": schema["type"]}):
        raise ValueError(f"`type` cannot be enforced beside `{keyword}`")
    if keyword == "oneOf":
        branches = [_alternatives(each, root) for each in schema[keyword]]
        pairs = (
            pair
            for both in itertools.combinations(branches, 2)
            for pair in itertools.product(*both)
        )
        if not all(itertools.starmap(_are_disjoint, pairs)):
            raise ValueError("`oneOf` cannot be enforced if its schemas may overlap. Use `anyOf`")


def _alternatives(schema: object, root: Schema) -> list[Schema]:
    """The plain schemas that it chooses from."""
    plain: dict[int, Schema] = {}
    finished: set[int] = set()

    def visit(each: Any, above: tuple[int, ...]) -> None:
        each = each if isinstance(each, dict) else {}
        if id(each) in above or len(above) > _DEEPEST:
            raise ValueError("a `$ref`, `allOf`, `anyOf` or `oneOf` leads back to itself")
        if id(each) not in finished:
            parts = [referenced(each["$ref"], root)] if "$ref" in each else []
            parts += [part for name in ("allOf", "anyOf", "oneOf") for part in each.get(name, ())]
            for part in parts:
                visit(part, (*above, id(each)))
            plain.update({} if parts else {id(each): each})
            finished.add(id(each))

    visit(schema, ())
    return list(plain.values())


def referenced(reference: str, root: Schema) -> Any:
    if not reference.startswith("#"):
        raise ValueError("a `$ref` may point only into the schema itself")
    found: Any = root
    for name in reference.split("/")[1:]:
        name = urllib.parse.unquote(name).replace("~1", "/").replace("~0", "~")
        if isinstance(found, list):
            found = {str(at): each for at, each in enumerate(found)}
        if not isinstance(found, dict) or name not in found:
            raise ValueError(f"the `$ref` {reference!r} points to nothing")
        found = found[name]
    return found


def _values(schema: object) -> list[Any] | None:
    """All that fit, if it lists them."""
    if not isinstance(schema, dict):
        return None
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _types(schema: Schema) -> set[str]:
    if (values := _values(schema)) is not None:
        return {_TYPES.get(type(value), "null") for value in values}
    named = schema.get("type", "object" if "properties" in schema else [*_TYPES.values(), "null"])
    types = {named} if isinstance(named, str) else set(named)
    return types | {"integer"} if "number" in types else types


def _are_disjoint(first: Schema, second: Schema) -> bool:
    """Whether no value fits both, by their types, their values or a property that tags them."""

    def differ(one: Any, other: Any) -> bool:
        ours, theirs = _values(one), _values(other)
        return ours is not None and theirs is not None and not any(v in theirs for v in ours)

    ours, theirs = first.get("properties", {}), second.get("properties", {})
    has_tag = any(differ(ours[name], theirs.get(name)) for name in ours)
    return has_tag or differ(first, second) or _types(first).isdisjoint(_types(second))


def _repeats(pattern: str) -> int:
    """How many a grammar has to spell out. Raises ValueError if it cannot follow the pattern."""
    #: Those in each open group, and those of the latest atom.
    groups, latest = [0], 0
    for part in PATTERN_PARTS.finditer(pattern):
        if part["lookaround"]:
            raise ValueError("`pattern` cannot be enforced with a lookahead or a lookbehind")
        if part["count"]:
            groups[-1] += max(latest, 1) * int(part["count"]) - latest
        elif part["group"]:
            groups.append(0)
        latest = groups.pop() if part[0] == ")" and groups[1:] else 0
        groups[-1] += latest
        if len(groups) > _DEEPEST:
            raise ValueError(f"`pattern` may nest {_DEEPEST} groups at most")
    return sum(groups)
