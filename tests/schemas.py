"""Random JSON schemas, and what a model that writes at random makes of a grammar."""

import xgrammar

KEYS = ["a", "ab", "Max Speed", "src/a.py", "é", 'q"t', "x-y"]
PATTERNS = [
    r"^[a-c]{2,4}$",
    r"^.{1,3}$",
    r"^\S+\s\S$",
    r'^"[^a]\\$',
    r"^(a|\t|)\d\W$",
    r"^\w+?-\D$",
]
FORMATS = ["email", "date", "uuid", "uri", "json-pointer", "relative-json-pointer", "uri-template"]


def random_schema(rng, depth=0, keys=KEYS):
    def inner():
        return random_schema(rng, depth + 1, keys)

    least = rng.randrange(3)
    kinds = [
        lambda: {"type": "string"},
        lambda: {"type": "string", "minLength": least, "maxLength": least + rng.randrange(1, 5)},
        lambda: {"type": ["string", "null"], "maxLength": rng.choice([3, 35, 40])},
        lambda: {"type": "string", "pattern": rng.choice(PATTERNS)},
        lambda: {"type": "string", "format": rng.choice(FORMATS)},
        lambda: {"enum": rng.sample(["3.10", 'a"b', "x\ny", "", 7, None, "true"], 3)},
        lambda: {"const": rng.choice(["2024", 1.5, False])},
        lambda: {"type": "integer", "minimum": -least, "maximum": 100 * least},
        lambda: {"type": "number", "exclusiveMinimum": least - 1.5, "maximum": 2.25},
        lambda: {"type": rng.choice(["boolean", "number", "integer"])},
        lambda: {"$ref": "#/$defs/Version"},
    ]
    if depth < 2:
        kinds += [
            lambda: {"anyOf": [inner(), inner()]},
            lambda: {"type": "array", "items": inner(), "minItems": least, "maxItems": 3},
            lambda: random_object(rng, depth + 1, keys),
        ]
    return rng.choice(kinds)()


def random_object(rng, depth=0, keys=KEYS):
    names = rng.sample(keys, rng.randint(1, 3))
    properties = {name: random_schema(rng, depth, keys) for name in names}
    schema = {"type": "object", "properties": properties, "required": names[: rng.randint(1, 3)]}
    if depth == 0:
        schema["$defs"] = {"Version": {"type": "string", "enum": ["3.10", "3.9"]}}
    return schema


def random_tokens(grammar, tokenizer, rng, end_of_string=""):
    """Favours what breaks JSON, and what brings a text to its end."""
    matcher, tokens = xgrammar.GrammarMatcher(grammar), []
    awkward = tokenizer.encode('\t\n\r\x01"\\ ,}]ua')
    while not matcher.is_terminated():
        tried = rng.sample(awkward, 2) + rng.sample(range(len(tokenizer)), len(tokenizer))
        if rng.random() < 0.2 and matcher.fork().accept_string(end_of_string):
            ending = tokenizer.encode(end_of_string)
            tokens += filter(matcher.accept_token, ending)
        if len(tokens) > 2000:
            raise AssertionError(f"The text does not end: {tokenizer.decode(tokens)!r}")
        tokens.append(next(filter(matcher.accept_token, tried)))
    return tokens[:-1]
