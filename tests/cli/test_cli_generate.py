"""`hf-ahsd generate`."""

import re
import subprocess
import sys
import time

import pytest

from hf_ahsd.io.loading.pair import Pair
from hf_ahsd.io.loading.setup import Setup
from tests import tiny
from tests.commands import read_rows, run, run_in_two_processes, write_rows

PROMPTS = [f"Question {number}" + "?" * (number % 7) for number in range(40)]


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def command(saved_pair, tmp_path, output):
    data = write_rows(tmp_path / "in.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    return [
        "generate",
        *saved_pair,
        "--max-new-tokens=24",
        "--batch-size=2",
        "--data",
        data,
        "--output",
        output,
    ]


@pytest.fixture(scope="module")
def expected(saved_pair):
    pair = Pair.load(Setup(model=saved_pair[1], device="cpu"))
    inputs = tiny.pad([pair.encode(prompt) for prompt in PROMPTS])
    return list(enumerate(pair.model.generate(**inputs, max_new_tokens=24)[:, -24:].tolist()))


def results(path):
    return [(row["index"], row["tokens"]) for row in read_rows(path)]


def test_one_prompt_is_streamed_beside_plain(saved_pair, capsys):
    assert (
        run(
            "generate",
            *saved_pair,
            "--max-new-tokens=60",
            "--compare",
            "Hello",
        )
        == 0
    )
    printed = capsys.readouterr().out
    plain, ours = re.findall(r"== \w+ ==\n(.*?)\n60 tokens in", printed, re.DOTALL)
    assert plain == ours != ""
    assert all(
        character.isprintable() or character > "\x9f" or character in "\n\t" for character in ours
    )
    assert re.search(r"target passes.*bypassed.*AHSD ran at [\d.]+x", printed, re.DOTALL)


def test_compare_with_an_int8_target_keeps_the_untouched_baseline(saved_pair, capsys):
    command = ["generate", *saved_pair, "--max-divergence=0.5", "--max-new-tokens=60", "--compare"]
    texts = []
    for extra in ([], ["--target-precision=int8"]):
        assert run(*command, *extra, "Hello") == 0
        printed = capsys.readouterr().out
        texts.append(re.findall(r"== [\w .]+ ==\n(.*?)\n\d+ tokens in", printed, re.DOTALL))
    assert texts[1][:3] == texts[0]
    plain, exact, lossy = texts[0]
    assert plain == exact != lossy
    names = re.findall(r"^(.*) ran at [\d.]+x", printed, re.MULTILINE)
    ours = ["AHSD", "Lossy AHSD at 0.5"]
    assert names == [*ours, *(f"{name} on an int8 target" for name in ["Plain", *ours])]


@pytest.mark.slow
def test_a_killed_run_resumes_with_no_row_lost_or_doubled(command, output, expected):
    process = subprocess.Popen([sys.executable, "-m", "hf_ahsd", *map(str, command)])
    while process.poll() is None and not (output.exists() and output.read_text().count("\n") >= 3):
        time.sleep(0.005)
    process.kill()
    process.wait()
    kept = output.read_text().splitlines()
    assert 3 <= len(kept) < len(PROMPTS)
    # The last line is torn, and the first is marked to show that it is not run again.
    output.write_text("\n".join(kept).replace('"error": null', '"error": null, "old": 1', 1)[:-20])
    assert run(*command, "--batch-size=5") == 0
    assert results(output) == expected
    assert sum("old" in row for row in read_rows(output)) == 1
    assert sorted(path.name for path in output.parent.glob("out*")) == [
        "out.jsonl",
        "out.jsonl.run.json",
    ]


@pytest.mark.slow
def test_two_processes_share_the_work_and_merge_it(command, output):
    run_in_two_processes(*command, "--target-precision=int8")
    assert [row["process"] for row in read_rows(output)] == [0, 1] * 20
    assert run(*command, "--target-precision=int8", "--output", alone := output.with_stem("a")) == 0
    assert results(output) == results(alone)


def test_a_part_left_by_another_process_is_taken_up(command, output, expected):
    run(*command)
    rows = read_rows(output)
    write_rows(output, rows[:5])
    write_rows(
        output.with_name("out.jsonl.hf-ahsd-part-1"), [row | {"process": 1} for row in rows[3:20]]
    )
    run(*command)
    assert results(output) == expected
    assert sum(row["process"] for row in read_rows(output)) == 17


def test_other_settings_and_other_files_are_refused(command, output, tmp_path, capsys):
    run(*command, "--limit=2")
    before, data = output.read_bytes(), (tmp_path / "in.jsonl").read_bytes()
    other = write_rows(tmp_path / "other.jsonl", [{"prompt": "a"}])
    for change, message in (
        ("--max-new-tokens=9", "max_new_tokens was 24, not 9"),
        (f"--data={tmp_path}/*.jsonl", "is among the files of --data"),
        (f"--output={other}", "does not say that this command wrote it"),
    ):
        assert run(*command, "--limit=2", change) == 2
        assert message in capsys.readouterr().err
    assert (output.read_bytes(), (tmp_path / "in.jsonl").read_bytes()) == (before, data)


def test_bad_rows_are_recorded_and_the_rest_go_on(command, output, tmp_path, expected):
    chat = [{"role": "user", "content": PROMPTS[0]}]
    write_rows(
        tmp_path / "in.jsonl", [{"prompt": each} for each in ("", "x" * 600, "\ud800", chat)]
    )
    assert run(*command) == 1
    empty, long, broken, good = read_rows(output)
    assert "empty" in empty["error"]
    assert "past the model's context" in long["error"]
    assert "half of a surrogate pair" in broken["error"]
    assert (good["error"], good["tokens"]) == (None, expected[0][1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either a prompt or --data"),
        ([" "], "empty"),
        (["hi", "--limit=3"], "--limit needs --data"),
        (["hi", "--seed=3"], "--seed needs --temperature"),
        (["--data=a.csv"], "needs --output"),
        (["--data=missing.csv", "--output=o.jsonl"], "missing.csv does not exist"),
    ],
)
def test_bad_options_are_named_before_a_model_loads(arguments, message, capsys):
    assert run("generate", "--model=/no/such/model", *arguments) == 2
    assert message in capsys.readouterr().err


def test_each_seed_has_its_own_samples(saved_pair, tmp_path):
    data, samples = write_rows(tmp_path / "in.jsonl", [{"prompt": "Hi"}] * 3), set()
    for seed in (0, 1, -1, 12345, 2**32, 2**70):
        output = tmp_path / f"{seed}.jsonl"
        options = ["--data", data, "--temperature=3", f"--seed={seed}", "--max-new-tokens=12"]
        assert run("generate", *saved_pair, *options, "--output", output) == 0
        samples |= {tuple(row["tokens"]) for row in read_rows(output)}
    assert len(samples) == 18
