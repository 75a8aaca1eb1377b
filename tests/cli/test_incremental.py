"""A bulk run grows with its data, and writes the format that its name says."""

import functools
import json
import random
import shutil
from collections import Counter
from pathlib import Path

import pandas
import pytest

from hf_ahsd.io.loading.pair import Pair
from hf_ahsd.io.runs.journal import Journal
from tests import tiny
from tests.commands import read_rows, run, write_rows

COMMAND = ["generate", "--model=model", "--data=in.jsonl", "--max-new-tokens=6"]
SAMPLING = ["--temperature=1.5", "--min-p=0.01", "--repetition-penalty=1.1"]


@pytest.fixture(autouse=True)
def _in_a_folder(saved_pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(saved_pair[1], "model")
    write_rows(Path("in.jsonl"), [{"prompt": f"Row {at}", "id": at} for at in range(6)])


@pytest.fixture
def written(monkeypatch):
    """The entries of the answers that are generated, once they are on the disk."""
    found, add = [], Journal.add

    def noting(journal, entry):
        add(journal, entry)
        found.extend([] if entry["error"] else [entry])

    monkeypatch.setattr(Journal, "add", noting)
    return found


def table(name):
    read = pandas.read_parquet if name.endswith("parquet") else pandas.read_json
    frame = read(name) if name.endswith("parquet") else read(name, lines=True, dtype=False)
    return json.loads(frame.drop(columns="stats").to_json(orient="records", double_precision=3))


class Killed(BaseException):
    pass


def killed_at(step, patch):
    """The run ends at one of its changes to the disk."""
    left = iter(range(step))

    def guarded(change, *arguments, **options):
        if next(left, None) is None:
            patch.undo()
            raise Killed
        return change(*arguments, **options)

    for owner, name in ((Path, "replace"), (Path, "unlink"), (Journal, "add")):
        change = functools.partial(guarded, getattr(owner, name))
        patch.setattr(owner, name, lambda *a, change=change, **k: change(*a, **k))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_edits_and_kills_gives_a_clean_runs_output(seed, written, monkeypatch):
    rng, name = random.Random(seed), ["out.jsonl", "out.jsonl.gz", "out.parquet"][seed]
    monkeypatch.setattr(Pair, "load", functools.partial(load_once, Pair.load, {}))
    texts, rows = [*"abcdefghi", "", "x" * 600], []
    for step in range(24):
        for _ in range(rng.randint(1, 3)):
            at = rng.randint(0, len(rows))
            new = [{"prompt": rng.choice(texts), "id": f"{step}"}] * rng.choice([0, 1, 1, 2])
            rows[at : at + rng.randint(0, 1)] = new
        write_rows(Path("in.jsonl"), [{"prompt": "first", "id": "0"}, *rows])
        options = [*SAMPLING, f"-n={rng.randint(1, 3)}", f"--batch-size={rng.randint(1, 4)}"]
        options += [f"--limit={rng.choice([3, 99, 99])}", *["--keep-columns=id"] * (step % 3 > 0)]
        for _ in range(rng.choice([0, 1, 2])):
            with pytest.MonkeyPatch.context() as patch:
                killed_at(rng.randrange(16), patch)
                try:
                    run(*COMMAND, *options, "--output", name)
                except Killed:
                    continue
        if step % 4 == 3:
            status = run(*COMMAND, *options, "--output", name)
            count = len(written)
            assert run(*COMMAND, *options, "--output", f"{step}-{name}") == status
            assert status == any(row["error"] for row in table(name))
            del written[count:]
            assert table(name) == table(f"{step}-{name}")
    answers = Counter(entry["ahsd_key"] for entry in written)
    assert len(answers) > 20
    assert set(answers.values()) == {1}
    unused = Path(f"{name}.hf-ahsd-unused")
    kept = [*table(name), *(read_rows(unused) if unused.exists() else ())]
    assert sorted(row["ahsd_key"] for row in kept if not row["error"]) == sorted(answers)


def load_once(load, pairs, setup, device):
    if not pairs:
        pairs[0] = load(setup, device)
    return pairs[0]


def test_a_mended_row_and_a_lifted_limit_run_alone(written):
    rows = read_rows(data := Path("in.jsonl"))
    write_rows(data, [rows[0], {"prompt": ""}, *rows[2:]])
    assert run(*COMMAND, "--limit=4", "--output=out.jsonl") == 1
    written.clear()
    write_rows(data, rows)
    assert run(*COMMAND, "--output=out.jsonl") == 0
    assert sorted(entry["index"] for entry in written) == [1, 4, 5]


def test_a_higher_limit_runs_only_the_answers_that_were_cut_off(written):
    assert run(*COMMAND, "--output=whole.jsonl") == 0
    stop = next(c for c in read_rows(Path("whole.jsonl"))[0]["text"] if c.isascii())
    assert run(*COMMAND, f"--stop={stop}", "--output=out.jsonl") == 0
    cut = [row["index"] for row in read_rows(Path("out.jsonl")) if row["finish_reason"] == "length"]
    written.clear()
    for name in ("out.jsonl", "clean.jsonl"):
        assert run(*COMMAND, f"--stop={stop}", "--max-new-tokens=9", "--output", name) == 0
    assert 0 < len(cut) == len(written) - 6 < 6
    grown, clean = ([row["tokens"] for row in table(n)] for n in ("out.jsonl", "clean.jsonl"))
    assert grown == clean


def test_other_settings_need_redo_and_the_old_answers_come_back(written, capsys):
    assert run(*COMMAND, "--output=out.jsonl") == 0
    greedy = read_rows(Path("out.jsonl"))
    assert run(*COMMAND, *SAMPLING, "--output=out.jsonl") == 2
    assert "--redo" in capsys.readouterr().err
    assert run(*COMMAND, *SAMPLING, "--output=out.jsonl", "--redo") == 0
    assert "6 earlier answers" in capsys.readouterr().err
    assert read_rows(Path("out.jsonl.hf-ahsd-unused")) == greedy != read_rows(Path("out.jsonl"))
    assert run(*COMMAND, "--output=out.jsonl", "--redo") == 0
    assert (read_rows(Path("out.jsonl")), len(written)) == (greedy, 12)


@pytest.mark.parametrize("suffix", ["jsonl.gz", "jsonl.bz2", "jsonl.xz", "jsonl.zst", "parquet"])
def test_each_format_holds_the_same_rows_and_resumes(suffix, written):
    for name in ("out.jsonl", f"out.{suffix}", f"out.{suffix}"):
        assert run(*COMMAND, "--logprobs", "--keep-columns=id", "--output", name) == 0
    assert table(f"out.{suffix}") == (rows := table("out.jsonl"))
    assert len(written) == 12
    assert all(len(row["logprobs"]) == 6 and max(row["logprobs"]) <= 0 for row in rows)


def test_parquet_takes_columns_of_mixed_types():
    chat = [{"role": "user", "content": "Hi"}]
    rows = [(chat, 1, {}), ("text", "two", {}), ("\ud800", 2**70, None)]
    write_rows(Path("in.jsonl"), [dict(zip(("prompt", "a", "b"), x, strict=True)) for x in rows])
    for _ in range(2):
        assert run(*COMMAND, "--keep-columns=a,b", "--output=out.parquet") == 1
    assert [(row["prompt"], row["a"], row["b"]) for row in table("out.parquet")] == [
        (json.dumps(chat), "1", "{}"),
        ("text", "two", "{}"),
        ("\\ud800", str(2**70), None),
    ]


def test_several_files_make_one_run():
    Path("more.txt").write_text("Last\n")
    assert run(*COMMAND, "--data", "m*.txt", "--output=out.jsonl") == 0
    assert [row["prompt"] for row in read_rows(Path("out.jsonl"))[-2:]] == ["Row 5", "Last"]


def test_a_models_stop_strings_apply_and_its_beams_and_samples_do_not(capsys):
    assert run(*COMMAND, "--output=plain.jsonl") == 0
    text = read_rows(Path("plain.jsonl"))[0]["text"]
    stop = next(character for character in text if character.isascii())
    own = {"stop_strings": stop, "num_beams": 2, "num_return_sequences": 2}
    Path("model/generation_config.json").write_text(json.dumps(own | {"pad_token_id": tiny.PAD}))
    assert run(*COMMAND, "--output=out.jsonl") == 0
    first, *others = read_rows(Path("out.jsonl"))
    assert (first["text"], first["finish_reason"]) == (text.partition(stop)[0], "stop")
    assert len(others) == 5
    assert run("generate", "--model=model", "--max-new-tokens=6", "Row 0") == 0
    assert "cut off" not in capsys.readouterr().out
    with pytest.warns(UserWarning, match="beam search"):
        assert run(*COMMAND, "--num-beams=2", "--output=beams.jsonl") == 0


def test_a_line_has_only_its_own_rows_columns():
    ann, bob = ({"prompt": name, "id": name, "email": f"{name}@x"} for name in ("Ann", "Bob"))
    zoe = {"prompt": "Ann", "id": "Zoe", "email": "Zoe@x"}
    for rows, columns in (([ann, bob], "id,email"), ([bob], "id"), ([bob, zoe], "id")):
        write_rows(Path("in.jsonl"), rows)
        assert run(*COMMAND, f"--keep-columns={columns}", "--output=out.jsonl") == 0
    assert [row["id"] for row in read_rows(Path("out.jsonl"))] == ["Bob", "Zoe"]
    assert "@x" not in Path("out.jsonl").read_text()


def test_two_kept_columns_never_share_a_field(capsys):
    write_rows(Path("in.jsonl"), [{"prompt": "Hi", "text": "a", "input_text": "b"}])
    assert run(*COMMAND, "--keep-columns=text,input_text", "--output=out.jsonl") == 2
    assert "both 'text' and 'input_text'" in capsys.readouterr().err


def test_a_lower_limit_holds_for_answers_that_ended_under_a_higher_one():
    assert run(*COMMAND[:3], "--max-new-tokens=20", "--output=whole.jsonl") == 0
    late = read_rows(Path("whole.jsonl"))[0]["tokens"][10]
    Path("model/generation_config.json").write_text(json.dumps({"eos_token_id": late}))
    for options in (["3"], ["20"], ["3", "--redo"]):
        assert run(*COMMAND[:3], "--output=out.jsonl", "--max-new-tokens", *options) == 0
    assert max(len(row["tokens"]) for row in read_rows(Path("out.jsonl"))) == 3


def test_a_failed_row_shows_in_the_status(capsys):
    write_rows(Path("in.jsonl"), [{"prompt": "Hi"}, {"prompt": ""}, {"prompt": None, "id": 1}])
    assert run(*COMMAND, "--output=out.jsonl") == 1
    assert "2 with an error" in capsys.readouterr().err
