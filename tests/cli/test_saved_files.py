"""The commands replace only their own files, and resume only the same work."""

import json
import os
import resource
import shutil
import stat
from pathlib import Path

import pytest

from hf_ahsd.evaluation import evaluate
from hf_ahsd.support.saving import save_files
from tests import tiny
from tests.commands import read_rows, run, write_rows

OPTIONS = ["--model=model", "--data=in.jsonl", "--max-new-tokens=4"]
GENERATE = ["generate", *OPTIONS, "--output=out.jsonl"]
EVAL = ["eval", *OPTIONS, "--output=."]


@pytest.fixture(autouse=True)
def _in_a_folder(saved_pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(saved_pair[1], "model")
    write_rows(Path("in.jsonl"), [{"prompt": "a"}, {"prompt": "b"}])


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *((EVAL, name) for name in ("results.json", "report.html", "plot.svg", "examples.jsonl")),
        (GENERATE, "out.jsonl"),
        (GENERATE, "out.jsonl.run.json"),
        (["calibrate", *OPTIONS, "--draft=none", "--output=mine.json"], "mine.json"),
        (["export", "."], "README.md"),
    ],
)
def test_a_users_file_is_never_replaced(command, name, capsys):
    Path(name).write_text('{"mine": 1}')
    assert run(*command) == 2
    assert name in capsys.readouterr().err
    assert Path(name).read_text() == '{"mine": 1}'


def test_files_named_like_parts_are_left_alone():
    assert run(*GENERATE) == 0
    rows = read_rows(Path("out.jsonl"))
    others = [write_rows(Path(f"out.jsonl.part-{end}"), rows[:1]) for end in ("2", "notes1")]
    assert run(*GENERATE) == 0
    assert [read_rows(each) for each in others] == [rows[:1]] * 2


def test_an_output_that_the_user_replaced_is_left_alone():
    assert run(*GENERATE) == 0
    Path("out.jsonl").write_text("my notes")
    assert run(*GENERATE) == 2
    assert Path("out.jsonl").read_text() == "my notes"


def test_a_pipe_is_not_replaced_by_a_file():
    os.mkfifo("out.jsonl")
    assert run(*GENERATE) == 2
    assert Path("out.jsonl").is_fifo()


@pytest.mark.parametrize("name", ["o.parquet.gz", "o.CSV", "o.csv.gz", "o.zip"])
def test_a_name_of_another_format_is_refused(name, capsys):
    assert run(*GENERATE, "--output", name) == 2
    assert "--output o.jsonl" in capsys.readouterr().err
    assert not Path(name).exists()


def test_a_private_output_stays_private():
    Path("out.jsonl").touch(0o600)
    assert run(*GENERATE) == run(*GENERATE) == 0
    assert {stat.S_IMODE(each.stat().st_mode) for each in Path().glob("out.jsonl*")} == {0o600}


def test_a_full_disk_leaves_every_earlier_file_whole():
    small, large = Path("small"), Path("large")
    save_files({small: ["old"], large: ["old"]}, lambda _: True)
    before, limits = set(Path().iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match="large cannot be written"):
            save_files({small: ["new"], large: ["new" * 100]}, lambda _: True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert small.read_text() == large.read_text() == "old"
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize("command", [GENERATE, EVAL])
def test_other_weights_under_the_same_name_are_refused(command, capsys):
    assert run(*command) == 0
    tiny.build(vocab_size=257, seed=1).save_pretrained("model")
    assert run(*command) == 2
    assert "the model has changed" in capsys.readouterr().err


def test_an_edited_metric_scores_the_stored_texts_again():
    for score in (1, 2):
        options = {"model": "model", "data": "in.jsonl", "max_new_tokens": 4, "output": "."}
        evaluate(**options, metric=lambda text, score=score: score)
        results = json.loads(Path("results.json").read_text())
        assert results["overall"]["plain"]["tasks"]["<lambda>"]["value"] == score
