"""What every kind of head must do beyond plain calls."""

import json

from tests import tiny
from tests.commands import read_rows, run, write_rows
from tests.frontend.test_json_schema import INPUTS, SCHEMA, TOKENIZER, verdicts


def check_grammars_and_commands(model, head, model_options, folder, class_name):
    """The head is also saved in `folder`, under the name "head"."""
    output = tiny.ahsd(model, head, INPUTS, json_schema=SCHEMA, tokenizer=TOKENIZER)
    assert verdicts(output.sequences) and output.ahsd_stats.draft_passes

    data = write_rows(folder / "in.jsonl", [{"prompt": f"Count to {n}"} for n in range(4)])
    options = [*model_options, "--draft", folder / "head", "--data", data, "--max-new-tokens=24"]
    assert run("generate", *options, "--output", folder / "out.jsonl") == 0
    assert all(row["stats"]["draft_passes"] for row in read_rows(folder / "out.jsonl"))

    assert run("calibrate", *options, "--output", folder / "profile.json") == 0
    assert run("calibrate", *options, "--draft=none", "--output", folder / "race.json") == 0
    ranking = json.loads((folder / "race.json").read_text())["about"]["ranking"]
    assert {name for name, *_ in ranking} == {str(folder / "head"), "none"}

    assert run("eval", *options, "--output", folder / "evaluation") == 0
    assert run("export", folder / "hub", "--results", folder / "evaluation/results.json") == 0
    card = (folder / "hub/README.md").read_text()
    assert f"hf_ahsd.{class_name}.from_pretrained('head'" in card
