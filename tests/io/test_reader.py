"""Prompt files as people save them."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import sys
import zipfile

import datasets
import openpyxl
import pandas
import pytest
import zstandard

from hf_ahsd.io.data import workbooks
from hf_ahsd.io.data.reader import Source, read_examples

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
        ("keyed.json", json.dumps({"prompts": PROMPTS})),
        ("meta.json", json.dumps({"version": 1, "data": [{"prompt": each} for each in PROMPTS]})),
        (
            "comma.csv",
            SEMICOLONS.replace("prompt", "prompt;notes, text")
            .replace("\n", ";x\n")
            .replace("text;x", "text"),
        ),
        ("titled.csv", "My prompts, week 3\n" + CSV),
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
        ("a.csv", CSV, {"prompt_column": "query"}, "no column named 'query'.*'id', 'prompt'"),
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
        ("a.txt", "日本 abc".encode("utf-16-le"), {}, "not valid utf-8"),
        ("a.csv", 'id,prompt\n1,a\n2,"open\n3,b\n4,c\n5,d\n', {}, "line 3 has a stray"),
        ("a.docx", "PK", {}, "is not one of"),
        ("a.xlsx", "PK", {}, "no readable workbook"),
        ("a.csv.gz", "PK", {}, "cannot be unpacked"),
        ("a.parquet", "nonsense", {}, "cannot be loaded"),
        ("a.csv", CSV, {"split": "test"}, "--split does not apply"),
        (
            "a.csv",
            "id,query,type\n1,Why?,science\n2,Name one,question\n3,Go,art\n",
            {},
            "'id', 'query', 'type'",
        ),
        ("a.csv", "query\nWhy?\ntext\nGo\n", {}, "could be the header, or a row"),
        ("a.csv", "Prompt\nid,prompt\n1,Why?\n", {}, "header of one column, or a title"),
        ("a.csv", "prompt;a,text\n1;2,3\n", {}, "separated by ',' or by ';'"),
        (
            "a.csv",
            'id,prompt\n1,"Open\n2,b\n3,It is 15"\n4,d\n',
            {},
            "lines 2 to 4 could be one row",
        ),
        ("a.csv", 'prompt\n"Open\nSay "a"\nIt is 15"\n', {}, "stray or unclosed quote"),
        ("a.csv", 'prompt\nSay "a"\n"Open\nIt is 15"\n', {}, "lines 3 to 4 could be one"),
        ("a.json", '{"train": ["a"], "test": ["b"]}', {}, "Name one with --split"),
        ("a.json", '{"prompt": ["a", "b"], "id": [1, 2, 3]}', {}, "or one conversation's turns"),
        ("a.json", "[" * 2000 + "]" * 2000, {}, "nested more than 100"),
        ("a.csv", CSV, {"template": "{prompt!r}"}, "Write a column as"),
        ("a.csv", CSV, {"template": "{prompt} {title}"}, "no column 'title'"),
        ("a.csv", CSV, {"keep_columns": ["key"]}, "no column 'key'"),
    ],
)
def test_unreadable_files_name_the_cause(tmp_path, name, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, name, content, **options)


def prompts(examples):
    return [example.error or example.prompt for example in examples]


def test_compressed_files(tmp_path):
    for suffix, codec in (("gz", gzip), ("bz2", bz2), ("xz", lzma), ("zst", zstandard)):
        assert (
            prompts(read(tmp_path, f"a[1].csv.{suffix}", codec.compress(CSV.encode()))) == PROMPTS
        )
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("inner.jsonl", JSONL)
    assert prompts(read_examples(Source(str(path)))) == PROMPTS
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("more.jsonl", JSONL)
    with pytest.raises(ValueError, match="has to hold one file"):
        read_examples(Source(str(path)))


def test_workbooks(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    for row in [["Week 3"], ["id", "Prompt"], *enumerate(PROMPTS)]:
        book.active.append(row)
    book.save(path)
    examples = read_examples(Source(str(path), keep_columns=["id"]))
    assert prompts(examples) == PROMPTS
    assert examples[2].kept == {"id": "2"}
    for title, lines in (("Read me", ["Week 3", "Ask me"]), ("old", ["prompt", "stale"])):
        sheet = book.create_sheet(title)
        for line in lines:
            sheet.append([line])
    book["old"].sheet_state = "hidden"
    book.save(path)
    assert prompts(read_examples(Source(str(path)))) == PROMPTS
    assert prompts(read_examples(Source(str(path), split="old"))) == ["stale"]
    book["old"].sheet_state = "visible"
    book.save(path)
    with pytest.raises(ValueError, match=r"--split.*'Sheet', 'old'"):
        read_examples(Source(str(path)))
    assert prompts(read_examples(Source(str(path), split="Sheet"))) == PROMPTS


def test_quotes_that_are_text_and_text_over_several_lines(tmp_path):
    quoted = '"To be" is from which play?'
    assert prompts(read(tmp_path, "a.tsv", f"id\tprompt\n1\t{quoted}\n2\tb\n")) == [quoted, "b"]
    for text in ("Dear all\nsorry, no", "Count:\n1, 2"):
        assert prompts(read(tmp_path, "a.csv", f'id,prompt\nx,"{text}"\ny,b\n')) == [text, "b"]


def test_messages_with_parts_and_tool_calls(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"n": 3}}}]}
    result = {"role": "tool", "content": "4"}
    rows = [
        [{"role": "user", "content": [{"type": "text", "text": "hi"}]}, call, result],
        [{"role": "user", "content": [{"type": "image_url", "image_url": "x"}]}],
    ]
    good, bad = read(tmp_path, "a.jsonl", "\n".join(json.dumps({"messages": row}) for row in rows))
    assert good.prompt == [{"role": "user", "content": "hi"}, call | {"content": ""}, result]
    assert "'image_url'" in bad.error


def test_a_row_that_is_nested_too_deep_fails_alone(tmp_path):
    rows = [f'{{"prompt": {"[" * depth}"a"{"]" * depth}}}' for depth in (0, 2000, 200, 0)]
    found = prompts(read(tmp_path, "a.jsonl", "\n".join(rows)))
    assert [each if each == "a" else "nested more than 100" in each for each in found] == [
        "a",
        True,
        True,
        "a",
    ]


def test_templates_keep_values_as_text(tmp_path):
    rows = json.dumps([{"instruction": "Say {input}", "input": "{0.__class__}"}])
    examples = read(tmp_path, "a.json", rows, template="{{{instruction}}}: {input}")
    assert prompts(examples) == ["{Say {input}}: {0.__class__}"]


@pytest.mark.parametrize(("split", "rows"), [("test[:2]", "01"), ("test[-1:]+train[50%:]", "323")])
def test_class_labels_and_slices(tmp_path, split, rows):
    data = datasets.Dataset.from_dict({"text": list("0123"), "label": [0, 1, 0, 1]})
    data = data.cast_column("label", datasets.ClassLabel(names=["even", "odd"]))
    (splits := datasets.DatasetDict({"train": data, "test": data})).save_to_disk(tmp_path)
    for source in (str(tmp_path), splits):
        examples = read_examples(Source(source, reference_column="label", split=split))
        assert "".join(prompts(examples)) == rows
        assert [each.references for each in examples] == [
            [["even", "odd"][int(n) % 2]] for n in rows
        ]


@pytest.mark.parametrize("orient", ["columns", "index", "split", "records", "table", "dict"])
@pytest.mark.parametrize("index", [None, list("abcde")])
def test_a_table_as_pandas_or_datasets_saves_it(tmp_path, orient, index):
    table = pandas.DataFrame(
        {"id": range(5), "question": PROMPTS, "answer": ["a", None, *"cde"]}, index
    )
    columns = datasets.Dataset.from_pandas(table).to_dict()
    text = json.dumps(columns) if orient == "dict" else table.to_json(orient=orient)
    examples = read(tmp_path, "table.json", text, reference_column="answer", keep_columns=["id"])
    assert [each.prompt for each in examples] == PROMPTS
    assert [each.references for each in examples] == [["a"], [], ["c"], ["d"], ["e"]]
    assert [each.kept["id"] for each in examples] == list(range(5))


def test_columns_of_chats_are_rows_and_one_chat_is_not(tmp_path):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    for document, rows in (
        ({"messages": [chat] * 2}, 2),
        ({"messages": chat}, 1),
        ({"turns": ["a", "b"]}, 1),
    ):
        assert len(read(tmp_path, "chat.json", json.dumps(document | {"id": [1, 2]}))) == rows
    with pytest.raises(ValueError, match=r"column 'text', or in each entry's 'prompt'"):
        read(tmp_path, "both.json", json.dumps({"text": {"prompt": {}}, "b": {"prompt": {}}}))


@pytest.mark.parametrize("title", ["Export,Text,", "Text,Export,Sheet", "Export,Text,2024", "Text"])
def test_a_title_that_holds_a_columns_name_is_never_taken_for_the_header(tmp_path, title):
    text = f"{title}\nid,prompt,answer\n1,Name a river.,Nile\n"
    with pytest.raises(ValueError, match=r"line 1 could be the header.*header in line 2"):
        read(tmp_path, "title.csv", text)


def test_a_cell_that_holds_a_columns_name_is_no_header(tmp_path):
    examples = read(tmp_path, "kinds.csv", ",text,kind\n0,Why?,question\n1,Because.,prompt\n")
    assert [each.prompt for each in examples] == ["Why?", "Because."]


def test_a_folder_is_read_as_its_files_are(tmp_path):
    (folder := tmp_path / "run[1]").mkdir()
    (folder / "train.csv").write_text("prompt\nother\n")
    (folder / "test.csv").write_text(CSV, encoding="utf-16")
    assert prompts(read_examples(Source(str(folder)))) == PROMPTS
    assert prompts(read_examples(Source(str(folder), split="train+test[:40%]")))[1:] == PROMPTS[:2]
    (folder / "test.jsonl").write_text(JSONL)
    with pytest.raises(ValueError, match="files of several kinds"):
        read_examples(Source(str(folder)))


def test_brackets_in_a_name_are_no_pattern(tmp_path):
    for name in ("run[1]", "run1"):
        (tmp_path / name).mkdir()
        for path in (f"{name}.parquet", f"{name}/a.parquet"):
            pandas.DataFrame({"prompt": [name]}).to_parquet(tmp_path / path)
    for name in ("run[1]", "run[1].parquet", "run1"):
        assert prompts(read_examples(Source(str(tmp_path / name)))) == [name.partition(".")[0]]


def test_data_in_memory_gives_the_plain_data_sets_rows():
    columns = {"id": ["x", "y", "z"], "prompt": ["a", "b", "c"], "label": [0, 1, 0]}
    data = datasets.Dataset.from_dict(columns)
    stream = data.to_iterable_dataset()
    formatted = [each.with_format(kind) for each in (data, stream) for kind in ("torch", "pandas")]
    for each in (columns, pandas.DataFrame(columns), {"test": data}, *formatted):
        examples = read_examples(Source(each, reference_column="label"))
        assert [(e.prompt, *e.references) for e in examples] == [("a", "0"), ("b", "1"), ("c", "0")]
    with pytest.raises(ValueError, match="needs the data's length"):
        read_examples(Source(stream, split="train[:34%]"))
    with pytest.raises(ValueError, match="columns of one length"):
        read_examples(Source(columns | {"id": []}))


@pytest.mark.parametrize("columns", [1, 2])
def test_a_failed_formula_is_its_rows_error(tmp_path, columns):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    for line, text in enumerate(["prompt", "a", "#N/A", None, "b", "#DIV/0!"], 3):
        for column, value in enumerate([text, text and "id"][:columns], 2):
            book.active.cell(line, column, value)
    book.save(path)
    failed = "the cell under 'prompt' holds {}".format
    assert prompts(read_examples(Source(str(path)))) == [
        "a",
        failed("#N/A"),
        "b",
        failed("#DIV/0!"),
    ]


def test_a_sheets_cells_read_as_they_are_shown(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    day, moment = datetime.date(2024, 1, 2), datetime.datetime(2024, 1, 2, 3, 4)
    for value in ("prompt", day, moment, True, 7, 0.1 + 0.2, "a_x000D_b"):
        book.active.append([value])
    book.active["C2"] = "a note beside the table"
    book.save(path)
    shown = ["2024-01-02", "2024-01-02 03:04:00", "TRUE", "7", "0.3", "a\rb"]
    assert prompts(read_examples(Source(str(path)))) == shown


def test_a_sheet_is_not_filled_up_to_a_far_cell(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["A2"], book.active["Z5000"] = "prompt", "a", "x"
    book.save(file := io.BytesIO())
    [(_, rows)] = workbooks._excel_sheets(file, None)
    assert sum(map(len, rows)) == 1 + 1 + 26


@pytest.mark.skipif(sys.version_info < (3, 11), reason="its csv module stops at a NUL")
def test_a_damaged_row_names_its_line_and_keeps_its_columns(tmp_path):
    text = 'id,prompt\n1,"two\nlines"\n2,a\0b\n3,one, two\n4,d\n'
    _, nul, wide, good = examples = read(tmp_path, "a.csv", text, keep_columns=["id"])
    assert [each.kept["id"] for each in examples] == list("1234")
    assert (nul.error, good.error) == ("line 4 has a NUL byte", None)
    assert wide.error.startswith("line 5 has more cells")


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_other_columns_may_be_many_and_hold_any_separator(tmp_path, delimiter, quoting):
    names = ["a|b", "c; d", "Preis, netto", *(f"c{number}" for number in range(2000))]
    for at in (0, 2, len(names)):
        writer = csv.writer(file := io.StringIO(), delimiter=delimiter, quoting=quoting)
        writer.writerows([*names[:at], each, *names[at:]] for each in ["prompt", *PROMPTS])
        assert prompts(read(tmp_path, "a.csv", file.getvalue())) == PROMPTS


def test_several_files_are_read_in_turn_each_in_its_own_way(tmp_path):
    contents = {"1.csv": CSV, "2.jsonl": '{"question": "q"}\n{"cut', "3.txt": "", "4.txt": "last"}
    for name, content in contents.items():
        (tmp_path / name).write_text(content, encoding="utf-8")
    for data in (str(tmp_path / "*.*"), [tmp_path / "1.csv", tmp_path / "[1-4].*"]):
        *first, damaged, last = prompts(read_examples(Source(data)))
        assert (first, last) == ([*PROMPTS, "q"], "last")
        assert damaged.startswith("2.jsonl: line 2")
        assert prompts(read_examples(Source(data, limit=6))) == first
    with pytest.raises(ValueError, match="matches no file"):
        read_examples(Source(str(tmp_path / "*.tsv")))


def test_the_split_all_joins_every_split():
    splits = {"train": [{"prompt": "a"}], "test": [{"prompt": "b"}]}
    assert prompts(read_examples(Source(splits, split="all"))) == ["a", "b"]


@pytest.mark.parametrize("row", ["Opening hours,question", "hello,question", "Refund,prompt"])
def test_a_label_that_is_also_a_columns_name_makes_no_header(tmp_path, row):
    examples = read(tmp_path, "a.csv", f"text,label\n{row}\nThanks,praise\n")
    assert prompts(examples) == [row.partition(",")[0], "Thanks"]
