"""Prompt files as people save them."""

import json

import datasets
import pytest

from hf_ahsd.data.reader import Source, read_examples

PROMPTS = ["007", "NA", "2024-01-02", "1.50", 'Café, "crème"; 5 €']
CSV = 'id,prompt\n1,007\n2,NA\n3,2024-01-02\n4,1.50\n5,"Café, ""crème""; 5 €"\n'
SEMICOLONS = 'id;prompt\n1;007\n2;NA\n3;2024-01-02\n4;1.50\n5;"Café, ""crème""; 5 €"\n'
JSONL = "".join(json.dumps({"prompt": prompt}, ensure_ascii=False) + "\n" for prompt in PROMPTS)
TEXT = "\n".join(PROMPTS)


def read(tmp_path, name, content, **options):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_examples(Source(str(path), **options))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CSV),
        ("semicolons.csv", SEMICOLONS),
        ("tabs.tsv", SEMICOLONS.replace(";", "\t").replace("\t 5", "; 5")),
        ("hint.csv", "sep=;\n" + SEMICOLONS),
        ("title.CSV", "My prompts, week 3\n\n" + CSV),
        ("blanks.csv", CSV.replace("\n2", "\n\n,\n2") + ",\n\n"),
        ("case.csv", CSV.replace("prompt", " Prompt ")),
        ("spaced.csv", CSV.replace(",", ", ").replace(",  ", ", ")),
        ("one-column.csv", "prompt\n" + TEXT),
        ("clean.jsonl", JSONL),
        ("blanks.jsonl", JSONL.replace("\n", "\n\n")),
        ("number.jsonl", JSONL.replace('"1.50"', "1.50").replace("prompt", "PROMPT", 1)),
        ("lines.json", JSONL),
        ("array.json", json.dumps([{"question": prompt} for prompt in PROMPTS], indent=1)),
        ("wrapped.json", json.dumps({"data": [{"prompt": prompt} for prompt in PROMPTS]})),
        ("strings.json", json.dumps(PROMPTS)),
        ("plain.txt", TEXT.replace("\n", "\n\n", 1)),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_variants_give_the_clean_files_prompts(tmp_path, name, content, newline, encoding):
    examples = read(tmp_path, name, content.replace("\n", newline).encode(encoding))
    assert [example.prompt for example in examples] == PROMPTS


def test_a_windows_encoding_has_to_be_named(tmp_path):
    with pytest.raises(ValueError, match=r"line 6.*--encoding cp1252"):
        read(tmp_path, "a.csv", CSV.encode("cp1252"))
    assert (
        read(tmp_path, "a.csv", CSV.encode("cp1252"), encoding="cp1252")[-1].prompt == PROMPTS[-1]
    )


def test_parquet_and_saved_data_sets(tmp_path):
    data = datasets.Dataset.from_list([{"pair": {"de": prompt, "en": "x"}} for prompt in PROMPTS])
    data.to_parquet(tmp_path / "a.parquet")
    datasets.DatasetDict({"train": data.select([0]), "test": data}).save_to_disk(tmp_path / "saved")
    for name in ("a.parquet", "saved"):
        examples = read_examples(Source(str(tmp_path / name), "pair.de", "pair.en", limit=4))
        assert [(each.prompt, each.references) for each in examples] == [
            (p, ["x"]) for p in PROMPTS[:4]
        ]
    with pytest.raises(ValueError, match="no split 'dev', only train, test"):
        read_examples(Source(str(tmp_path / "saved"), split="dev"))


def test_a_bad_row_keeps_its_place_and_its_cause(tmp_path):
    chat = [{"role": "user", "content": "Hi"}]
    rows = [
        {"prompt": " "},
        {"prompt": None},
        {"prompt": {"a": 1}},
        {"prompt": chat},
        {"prompt": ["a", "b"]},
    ]
    examples = read(tmp_path, "a.jsonl", "\n".join([*map(json.dumps, rows), '{"prompt": "cut']))
    assert [example.prompt for example in examples[3:5]] == [chat, "a"]
    causes = ["empty", "empty", "neither text nor", "", "", "line 6 is not valid JSON"]
    for example, cause in zip(examples, causes, strict=True):
        assert cause in example.error if cause else example.error is None
    assert "more cells" in read(tmp_path, "a.csv", "id,prompt\n1,one, two\n2,b\n")[0].error


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", "", {}, "is empty"),
        ("a.csv", "prompt\n", {}, "is empty"),
        ("a.csv", CSV, {"prompt_column": "query"}, "no column named 'query'.*id,prompt"),
        (
            "a.jsonl",
            JSONL,
            {"reference_column": "answer"},
            "no column 'answer'.*--reference-column",
        ),
        ("a.csv", "prompt,Prompt\na,b\n", {}, "appears twice"),
        ("a.csv", 'id,prompt\n1,"open\n2,b\n', {}, "unclosed quote"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": "b"}\n', {}, "not valid JSON"),
        ("a.json", '// note\n[{"prompt": "a"}, {"prompt": "b"}]', {}, "not valid JSON"),
        ("a.txt", "abc".encode("utf-16-le"), {}, "UTF-16"),
        ("a.xlsx", "PK", {}, "is not one of"),
        ("a.parquet", "nonsense", {}, "cannot be loaded"),
        ("a.csv", CSV, {"split": "test"}, "apply to a Hub data set"),
    ],
)
def test_unreadable_files_name_the_cause(tmp_path, name, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, name, content, **options)
