"""`json_schema=` on every route."""

import json
from typing import Literal

import pydantic
import pytest

import hf_ahsd
from tests import tiny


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
