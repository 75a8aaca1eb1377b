"""How a row's columns become a prompt and its references."""

import json

import numpy as np
import pandas
import pytest

from hf_ahsd.io.data.reader import Source, read_examples

SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": "What's 1 + 1?"}
ANSWER = {"role": "assistant", "content": "2"}
SQUAD = {"text": ["2", "two"], "answer_start": [0, 5]}


def example_of(row, **options):
    [example] = read_examples(Source([row], **options))
    return example


@pytest.mark.parametrize("saved_as", [json.dumps, list, np.array])
def test_a_chat_in_a_csv_ends_with_its_reference(tmp_path, saved_as):
    chat = saved_as([QUESTION, ANSWER, QUESTION, ANSWER])
    pandas.DataFrame({"id": [1], "messages": [chat]}).to_csv(path := tmp_path / "a.csv")
    [example] = read_examples(Source(str(path)))
    assert (example.prompt, example.references) == ([QUESTION, ANSWER, QUESTION], ["2"])


def test_a_named_reference_wins_and_the_answer_still_leaves_the_prompt():
    example = example_of({"messages": [QUESTION, ANSWER], "gold": "two"}, reference_column="gold")
    assert (example.prompt, example.references) == ([QUESTION], ["two"])


@pytest.mark.parametrize(
    ("row", "options", "prompt"),
    [
        ({"system": "Be brief.", "prompt": QUESTION["content"]}, {}, [SYSTEM, QUESTION]),
        ({"System_Prompt": "Be brief.", "messages": [QUESTION]}, {}, [SYSTEM, QUESTION]),
        ({"system": "Be brief.", "messages": [SYSTEM, QUESTION]}, {}, [SYSTEM, QUESTION]),
        (
            {"rules": "Be brief.", "text": [QUESTION]},
            {"system_column": "rules"},
            [SYSTEM, QUESTION],
        ),
        ({"system": "Linux", "prompt": "a"}, {"system_column": ""}, "a"),
        ({"system": "Linux", "prompt": "a"}, {"template": "{system}: {prompt}"}, "Linux: a"),
        ({"system": float("nan"), "prompt": "a"}, {}, "a"),
        ({"instruction": "Shorten.", "input": "A text"}, {}, "Shorten.\n\nA text"),
        ({"instruction": "Sing.", "input": ""}, {}, "Sing."),
        ({"question": "Who?", "context": "A text"}, {}, "A text\n\nWho?"),
        ({"question": "Who?", "context": "A text"}, {"prompt_column": "question"}, "Who?"),
        ({"prompt": '["a", "b"]'}, {}, '["a", "b"]'),
        ({"turns": '["a", "b"]'}, {}, "a"),
    ],
)
def test_the_columns_that_make_the_prompt(row, options, prompt):
    example = example_of(row, **options)
    assert (example.error, example.prompt) == (None, prompt)


@pytest.mark.parametrize(
    ("reference", "texts"),
    [
        ([QUESTION, ANSWER], ["2"]),
        (json.dumps([ANSWER]), ["2"]),
        (ANSWER, ["2"]),
        (SQUAD, ["2", "two"]),
        (repr(SQUAD), ["2", "two"]),
        (float("nan"), []),
        ([0, None], ["0"]),
        ('{"text": "a"}', ['{"text": "a"}']),
    ],
)
def test_a_reference_is_its_text(reference, texts):
    example = example_of({"prompt": "a", "gold": reference}, reference_column="gold")
    assert (example.error, example.references) == (None, texts)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [SYSTEM, ANSWER]}, "no question"),
        ({"messages": json.dumps([QUESTION])[:-3]}, "not valid JSON"),
        ({"turns": "['a' 'b']"}, "not valid JSON"),
        ({"messages": [SYSTEM, QUESTION], "system": "Ramble."}, "different system prompts"),
        ({"instruction": None, "input": "A text"}, "the prompt is empty"),
        ({"prompt": float("nan")}, "the prompt is empty"),
        ({"prompt": "a", "gold": {"value": "2"}}, "column.field"),
        ({"prompt": "a", "gold": [QUESTION]}, "not the assistant's"),
    ],
)
def test_a_row_that_is_unclear_fails_with_the_cause(row, cause):
    assert cause in example_of({"gold": ""} | row, reference_column="gold").error
