"""Gives a call's arguments the types that the function's schema allows."""

import itertools
import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from hf_ahsd.frontend.schema.check import Schema, referenced
from hf_ahsd.server.chat.arguments import JSON, Bare, Number, as_json
from hf_ahsd.support.aliases import Json

#: What speaks against a way to read a value. The way with the lowest sum is taken.
_BARE_AS_TEXT, _CONVERTED, _UNDECLARED, _BREAKS_A_RULE = 1, 2, 3, 1000
_MOST_ALTERNATIVES = 256
_ANYTHING: Schema = {}
_COMBINATIONS = ("$ref", "allOf", "anyOf", "oneOf")


class _Fit(NamedTuple):
    penalty: float
    value: Any


_NO_FIT = _Fit(math.inf, None)


class Parameters:
    """A function's schema. Only a strict one has been checked, so any part may be malformed."""

    def __init__(self, schema: Schema | None) -> None:
        self._root = schema or _ANYTHING
        #: By ids. Each entry keeps its objects alive, so that no id is used again.
        self._plain: dict[int, tuple[Schema, list[Schema]]] = {}
        self._fits: dict[tuple[int, int], tuple[Any, _Fit]] = {}

    @property
    def names(self) -> set[str]:
        try:
            options = self._alternatives(self._root)
        except RecursionError:
            return set()
        return {name for option in options for name in _part(option, "properties", dict)}

    def typed(self, arguments: Any) -> Json | None:
        """The arguments with their types, or None if a value fits none that it may have."""
        try:
            value = self._fit(arguments, self._root).value
        except RecursionError:
            return None
        return value if isinstance(value, dict) else None

    def _fit(self, value: object, schema: object) -> _Fit:
        schema = schema if isinstance(schema, dict) and schema else _ANYTHING
        if (key := (id(value), id(schema))) not in self._fits:
            best = _NO_FIT
            for penalty, reading in _readings(value):
                if penalty >= best.penalty:
                    break
                for option in self._alternatives(schema):
                    fit = self._fit_plain(reading, option)
                    if penalty + fit.penalty < best.penalty:
                        best = _Fit(penalty + fit.penalty, fit.value)
            self._fits[key] = value, best
        return self._fits[key][1]

    def _fit_plain(self, value: object, schema: Schema) -> _Fit:
        allowed = _allowed_types(schema)
        if allowed and allowed.isdisjoint(_types_of(value)):
            return _NO_FIT
        if isinstance(value, dict):
            fit = self._fit_object(value, schema)
        elif isinstance(value, list):
            fit = self._fit_array(value, schema)
        elif isinstance(value, Number) and allowed and "number" not in allowed:
            fit = _Fit(0, Number(re.sub(r"\.0*\Z", "", value)))
        elif isinstance(value, Bare):
            is_formal = any(name in schema for name in ("enum", "const", "format"))
            is_padded = is_formal and value not in _listed(schema)
            fit = _Fit(0, value.strip() if is_padded else str(value))
        else:
            fit = _Fit(0, value)
        return _Fit(fit.penalty + _BREAKS_A_RULE * _breaks_a_rule(fit.value, schema), fit.value)

    def _fit_object(self, members: Json, schema: Schema) -> _Fit:
        properties, required = _part(schema, "properties", dict), _part(schema, "required", list)
        others = schema.get("additionalProperties")
        penalty: float = _BREAKS_A_RULE * sum(str(name) not in members for name in required)
        typed = {}
        for name, value in members.items():
            fit = self._fit(value, properties.get(name, others))
            if fit.penalty == math.inf and name not in required and _is_null(value):
                penalty += _UNDECLARED  # models write null for what they mean to leave out
                continue
            typed[name] = fit.value
            penalty += fit.penalty
            if name not in properties and (properties or others is False):
                penalty += _BREAKS_A_RULE if others is False else _UNDECLARED * (not others)
        return _Fit(penalty, typed)

    def _fit_array(self, items: list[Any], schema: Schema) -> _Fit:
        first = _part(schema, "prefixItems", list) or _part(schema, "items", list)
        schemas = itertools.chain(first, itertools.repeat(schema.get("items")))
        fits = list(map(self._fit, items, schemas))
        return _Fit(sum(fit.penalty for fit in fits), [fit.value for fit in fits])

    def _alternatives(self, schema: object) -> list[Schema]:
        """The schemas without references and unions, of which a value has to fit one."""
        if not isinstance(schema, dict):
            return [_ANYTHING]
        if id(schema) not in self._plain:
            self._plain[id(schema)] = schema, []  # for a reference that leads back here
            factors = [self._alternatives(each) for each in _part(schema, "allOf", list)]
            for keyword in ("anyOf", "oneOf"):
                if union := _part(schema, keyword, list):
                    factors.append([plain for each in union for plain in self._alternatives(each)])
            if reference := _part(schema, "$ref", str):
                factors.append(self._alternatives(self._referenced(reference)))
            own = {name: part for name, part in schema.items() if name not in _COMBINATIONS}
            products = itertools.islice(itertools.product([own], *factors), _MOST_ALTERNATIVES)
            self._plain[id(schema)] = schema, list(map(_intersection, products))
        return self._plain[id(schema)][1]

    def _referenced(self, reference: str) -> Any:
        try:
            return referenced(reference, self._root)
        except ValueError:  # nothing is fetched, so nothing is known about it
            return _ANYTHING


def _readings(value: object) -> Iterator[tuple[int, Any]]:
    """What a value may stand for, with the likeliest first."""
    if isinstance(value, Bare):
        spelled = list(_spelled_by(value))
        yield from ((0, each) for each in spelled if type(each) is not str)
        yield _BARE_AS_TEXT, value
        yield from ((_CONVERTED, each) for each in spelled if type(each) is str)
        return
    yield 0, value
    if type(value) is str:
        yield from ((_CONVERTED, each) for each in _spelled_by(value) if type(each) is not str)
    elif value is not None:
        yield _CONVERTED, as_json(value)


def _spelled_by(text: str) -> Iterator[Any]:
    """The value that the whole text spells, if it spells one."""
    reading = JSON.read(text + ",")  # a word is whole only if something follows it
    is_all = reading.end is not None and not text[reading.end :].strip()
    if is_all and not text.lstrip().startswith("(") and not _has_bare_word(reading.value):
        yield reading.value


def _has_bare_word(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_bare_word, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Bare)


def _is_null(value: object) -> bool:
    return value is None or (isinstance(value, Bare) and value.strip() in ("", "null", "None"))


def _types_of(value: object) -> set[str]:
    if isinstance(value, bool):
        return {"boolean"}
    if isinstance(value, Number | int | float):
        is_whole = re.fullmatch(r"-?\d+(?:\.0*)?", str(value)) or float(value).is_integer()
        return {"number", "integer"} if is_whole else {"number"}
    if isinstance(value, str):
        return {"string"}
    if isinstance(value, dict):
        return {"object"}
    return {"array"} if isinstance(value, list) else {"null"}


def _allowed_types(schema: Schema) -> set[str]:
    """Empty if it allows any."""
    named = schema.get("type", [])
    allowed = set(map(str, named if isinstance(named, list) else [named]))
    allowed &= {"string", "number", "integer", "boolean", "null", "array", "object"}
    allowed = allowed or {kind for value in _listed(schema) for kind in _types_of(value)}
    if not allowed and "properties" in schema:
        allowed = {"object"}
    return allowed | {"null"} if allowed and schema.get("nullable") else allowed


def _listed(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else _part(schema, "enum", list)


def _breaks_a_rule(value: object, schema: Schema) -> bool:
    """Whether it breaks a rule that tells a union's branches apart. The tool may then refuse it."""
    if listed := _listed(schema):
        plain = json.loads(as_json(value), parse_int=float)
        return not any(each == plain and _types_of(each) == _types_of(plain) for each in listed)
    size: float
    if isinstance(value, Number):
        size, bounds = float(value), ("minimum", "maximum")
    elif isinstance(value, str | list):
        size = len(value)
        bounds = ("minItems", "maxItems") if type(value) is list else ("minLength", "maxLength")
    else:
        return False
    least, most = (schema.get(name) for name in bounds)
    is_too_small = isinstance(least, int | float) and size < least
    return is_too_small or (isinstance(most, int | float) and size > most)


def _intersection(schemas: tuple[Schema, ...]) -> Schema:
    both = {name: part for schema in schemas for name, part in schema.items()}
    if "properties" in both:
        parts = (_part(schema, "properties", dict) for schema in schemas)
        both["properties"] = {name: each for part in parts for name, each in part.items()}
    both["required"] = [name for schema in schemas for name in _part(schema, "required", list)]
    if patterned := list(_part(both, "patternProperties", dict).values()):
        # A caller's pattern could take any time to match, so a value may fit any of them.
        others = filter(None, [both.get("additionalProperties")])
        both["additionalProperties"] = {"anyOf": [*patterned, *others]}
        del both["patternProperties"]
    return both


def _part(schema: Schema, keyword: str, kind: type) -> Any:
    return part if isinstance(part := schema.get(keyword), kind) else kind()
