"""`json_schema=` on every route."""

import json
import random
from typing import Literal

import jsonschema
import pydantic
import pytest
import xgrammar

import hf_ahsd
from hf_ahsd.frontend.schema.grammar import schema_grammar, schema_text
from tests import tiny
from tests.schemas import random_object, random_tokens


class Verdict(pydantic.BaseModel):
    mood: Literal["good", "bad"]
    sure: bool


TOKENIZER, SCHEMA = tiny.byte_tokenizer(), Verdict.model_json_schema()
INPUTS = {
    **TOKENIZER(["Well?", "And then?"], padding=True, return_tensors="pt"),
    "max_new_tokens": 60,
}


@pytest.fixture
def model():
    return tiny.build(vocab_size=257)


def verdicts(sequences):
    texts = TOKENIZER.batch_decode(sequences[:, 9:], skip_special_tokens=True)
    return [Verdict.model_validate_json(text) for text in texts]


@pytest.mark.parametrize("schema", [Verdict, SCHEMA, json.dumps(SCHEMA)])
def test_a_class_a_dict_and_text_are_followed(route, model, draft, schema):
    arguments = {"assistant_model": draft, "json_schema": schema, "tokenizer": TOKENIZER}
    assert len(verdicts(route(model, **INPUTS, **arguments))) == 2


def test_enable_bulk_runs_and_fallbacks_follow_it(model):
    arguments = {"json_schema": SCHEMA, "tokenizer": TOKENIZER}
    with hf_ahsd.enable(model, **arguments, continuous_batching=True):
        expected = verdicts(model.generate(**INPUTS))
        with pytest.warns(UserWarning, match="AHSD cannot"):
            fallen = model.generate(
                **INPUTS, output_hidden_states=True, return_dict_in_generate=True
            )
    assert verdicts(fallen.sequences) == expected
    answers = hf_ahsd.generate_batch(model, tiny.unpadded(INPUTS), **arguments, max_new_tokens=60)
    texts = (TOKENIZER.decode(each.tokens, skip_special_tokens=True) for each in answers)
    assert list(map(Verdict.model_validate_json, texts)) == expected


def test_mistakes_are_named(model):
    with pytest.raises(ValueError, match="needs `tokenizer=`"):
        hf_ahsd.generate(model, **INPUTS, json_schema=SCHEMA)
    for schema in ("{", [1], {"type": "colour"}):
        with pytest.raises(ValueError, match="json_schema cannot be used"):
            hf_ahsd.generate(model, **INPUTS, json_schema=schema, tokenizer=TOKENIZER)


NUMBERS = {"type": "array", "items": {"type": "integer"}}


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        (NUMBERS | {"uniqueItems": True}, "uniqueItems"),
        (NUMBERS | {"items": {"not": {"const": 4}}}, "not"),
        ({"allOf": [{"type": "integer"}, {"minimum": 5}]}, "allOf"),
        ({"type": "number", "multipleOf": 0.5}, "multipleOf"),
        ({"type": "object", "required": ["a"]}, "required"),
        ({"type": "string", "pattern": "^a+$", "maxLength": 2}, "maxLength"),
        ({"type": "string", "pattern": "^(?=b)a$"}, "pattern"),
        ({"type": "string", "pattern": "(" * 30_000 + ")" * 30_000}, "pattern"),
        ({"type": "string", "pattern": "^(a{999}b){999}$"}, "pattern"),
        ({"properties": {str(name): {} for name in range(999)}}, "properties"),
        ({"anyOf": []}, "anyOf"),
        ({"allOf": [{"$ref": "#"}]}, "allOf"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"$defs": {"a": {"minimum": 3}}, "$ref": "#/$defs/a"}, "minimum"),
        ({"enum": ["a", "bbb"], "maxLength": 2}, "maxLength"),
        ({"type": "string", "enum": ["a", 1]}, "type"),
        ({"type": "string", "pattern": r"a\b"}, "pattern"),
        ({"type": "number", "minimum": 1e-9, "maximum": 1e-8}, "minimum"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"type": "object", "patternProperties": {"^a": NUMBERS, "b$": {}}}, "patternProperties"),
        ({"properties": {"a": {}}, "patternProperties": {"^a": NUMBERS}}, "patternProperties"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_not_be_enforced_is_refused_by_name(schema, keyword):
    with pytest.raises(ValueError, match=f"`{keyword}`"):
        schema_text(schema, limits_size=True)


def test_what_pydantic_writes_is_taken():
    class Cat(pydantic.BaseModel):
        kind: Literal["cat"]
        lives: int = pydantic.Field(9, ge=0, le=9)

    class Dog(pydantic.BaseModel):
        kind: Literal["dog"]
        name: str | None = pydantic.Field(pattern=r"^\([a-z(]{2,9}\)$")
        friends: list["Dog"]

    class Home(pydantic.BaseModel):
        pet: Cat | Dog = pydantic.Field(discriminator="kind", description="Who lives here")
        verdict: Verdict
        counts: dict[str, float]
        place: tuple[int, bool]

    assert json.loads(schema_text(Home)) == Home.model_json_schema()


@pytest.mark.parametrize("step", [2, 7, 100])
def test_the_multiples_that_are_taken_are_enforced(step):
    tokenizer = xgrammar.TokenizerInfo.from_huggingface(TOKENIZER)
    schema = schema_text({"type": "integer", "multipleOf": step})
    grammar = xgrammar.GrammarCompiler(tokenizer).compile_json_schema(schema)

    def fits(number):
        matcher = xgrammar.GrammarMatcher(grammar)
        return matcher.accept_string(str(number)) and matcher.accept_token(tiny.PAD)

    assert list(filter(fits, range(300))) == list(range(0, 300, step))


def test_whatever_the_grammar_allows_is_valid():
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo.from_huggingface(TOKENIZER))
    for seed in range(60):
        schema = random_object(rng := random.Random(seed))
        grammar = compiler.compile_grammar(schema_grammar(schema_text(schema)))
        for _ in range(3):
            text = TOKENIZER.decode(random_tokens(grammar, TOKENIZER, rng))
            jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("seed", range(6))
def test_a_random_models_samples_are_valid(model, draft, seed):
    schema = random_object(random.Random(seed))
    # It leans to what breaks a string, and to what ends a value.
    bias = [[TOKENIZER.encode(each), 4.0] for each in '\t\n\\",}]@']
    arguments = {"json_schema": schema, "tokenizer": TOKENIZER, "sequence_bias": bias}
    arguments |= {"do_sample": True, "top_k": 0, "seed": seed, "max_new_tokens": 400}
    answers = hf_ahsd.generate_batch(model, [[3, 4]] * 4, assistant_model=draft, **arguments)
    ended = [answer for answer in answers if answer.finish_reason == "stop"]
    assert ended
    for answer in ended:
        text = TOKENIZER.decode(answer.tokens, skip_special_tokens=True)
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("limit", [{"maxLength": 9}, {"maxLength": 500}, {"minLength": 9}])
def test_a_string_of_limited_length_takes_every_escape_and_no_raw_tab(limit):
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]))
    grammar = compiler.compile_grammar(schema_grammar(json.dumps({"type": "string", **limit})))
    assert xgrammar.GrammarMatcher(grammar).accept_string(r'"\n\"\\\/\t\b\u00e9\ud83c\udf0aé"')
    for start in (b"\t", b"\x01", b"\\q", b"\\udf0a", b"\xe0\x80\x80"):
        assert not xgrammar.GrammarMatcher(grammar).accept_string(b'"' + start)
