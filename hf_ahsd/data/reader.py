"""Reads prompts from a file, a folder or the Hub."""

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets

from hf_ahsd.data.text_files import (
    Record,
    normalized,
    parse_csv,
    parse_json,
    parse_lines,
    read_text,
)

Chat = list[dict[str, str]]

_USUAL_COLUMNS = ("prompt", "question", "messages", "turns", "instruction", "text", "input")
_TEXT_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".txt")


@dataclass(frozen=True)
class Source:
    #: A path or a Hub id.
    data: str
    prompt_column: str | None = None
    reference_column: str | None = None
    limit: int | None = None
    split: str | None = None
    subset: str | None = None
    encoding: str | None = None
    #: Keep only the rows of this category, where rows have one.
    category: str | None = None

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "Source":
        given = {field.name: options.get(field.name) for field in dataclasses.fields(cls)}
        return cls(str(given.pop("data") or ""), **given)


@dataclass
class Example:
    prompt: str | Chat = ""
    references: list[str] = field(default_factory=list)
    category: str | None = None
    #: Why the row cannot be run.
    error: str | None = None


def read_examples(source: Source) -> list[Example]:
    """Blank rows are skipped. Any other bad row stays, with its cause."""
    records: Iterable[Record] = _read_records(source)
    if source.category is not None:
        records = (
            record
            for record in records
            if isinstance(record, str) or record.get("category", source.category) == source.category
        )
    rows = list(itertools.islice(records, source.limit))
    if not rows:
        raise ValueError(f"{source.data} is empty: it has no rows.")
    columns = list(dict.fromkeys(name for row in rows if isinstance(row, dict) for name in row))
    if not columns:
        raise ValueError(f"{source.data} has no readable row: {rows[0]}.")

    usual = columns if len(columns) == 1 else _USUAL_COLUMNS
    wanted = [source.prompt_column] if source.prompt_column else usual
    prompt = _choose_column(source, columns, wanted, "--prompt-column")
    reference = source.reference_column and _choose_column(
        source, columns, [source.reference_column], "--reference-column"
    )
    return [_as_example(row, prompt, reference) for row in rows]


def fingerprint(examples: Sequence[Example]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        digest.update(json.dumps(dataclasses.astuple(example)).encode())
    return digest.hexdigest()


def _read_records(source: Source) -> Iterable[Record]:
    path = Path(source.data)
    suffix = path.suffix.lower()
    if not path.is_file():
        is_local = suffix in (*_TEXT_SUFFIXES, ".parquet") or path.is_absolute()
        if is_local and not path.exists() and not source.data.startswith("https://"):
            raise ValueError(f"{path} does not exist.")
    elif source.split or source.subset:
        raise ValueError(f"--split and --subset apply to a Hub data set, and {path} is a file.")
    elif suffix in _TEXT_SUFFIXES:
        return _read_text_file(path, source)
    elif suffix != ".parquet":
        raise ValueError(f"{path} is not one of {', '.join(_TEXT_SUFFIXES)} or .parquet.")
    if source.encoding:
        raise ValueError(f"--encoding applies to a text file, and {source.data} is not one.")
    return _read_dataset(path, source)


def _read_text_file(path: Path, source: Source) -> list[Record]:
    # The loaders in `datasets` guess types (007, NA, dates), and give up on the first bad line.
    text = read_text(path, source.encoding)
    try:
        if path.suffix.lower() == ".txt" or not text.strip():
            return parse_lines(text)
        if path.suffix.lower() in (".csv", ".tsv"):
            return parse_csv(
                text, [source.prompt_column] if source.prompt_column else _USUAL_COLUMNS
            )
        return parse_json(text)
    except ValueError as error:
        raise ValueError(f"{path} cannot be read: {error}.") from error


def _read_dataset(path: Path, source: Source) -> Iterator[Record]:
    try:
        if path.is_file():
            splits = datasets.load_dataset("parquet", data_files=str(path), streaming=True)
        elif source.data.startswith("https://") and path.suffix == ".jsonl":
            splits = datasets.load_dataset("json", data_files=source.data, streaming=True)
        elif (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            splits = datasets.load_from_disk(str(path))
        else:
            splits = datasets.load_dataset(source.data, source.subset, streaming=True)
        if not isinstance(splits, dict):
            splits = {"train": splits}
        preferred = (name for name in ("test", "validation") if name in splits)
        split = source.split or next(preferred, next(iter(splits)))
        if split not in splits:
            raise ValueError(f"it has no split {split!r}, only {', '.join(map(str, splits))}")
        yield from splits[split]
    except Exception as error:  # a dozen unrelated types, from the network to the file format
        raise ValueError(f"{source.data} cannot be loaded as a data set: {error}") from error


def _choose_column(source: Source, columns: list[str], wanted: Sequence[str], flag: str) -> str:
    known = set(map(normalized, columns))
    for name in wanted:
        if normalized(name) in known or normalized(name.partition(".")[0]) in known:
            return name
    raise ValueError(
        f"{source.data} has no column {' or '.join(map(repr, wanted))}. "
        f"Its columns are {', '.join(map(repr, columns))}. Name one with {flag}."
    )


def _cell(row: Any, column: str) -> Any:
    """`translation.de` reaches into a nested field."""
    if not isinstance(row, dict):
        return None
    if column in row:
        return row[column]
    for name, value in row.items():
        if normalized(name) == normalized(column):
            return value
    outer, dot, inner = column.partition(".")
    return _cell(_cell(row, outer), inner) if dot else None


def _as_example(row: Record, prompt_column: str, reference_column: str | None) -> Example:
    if isinstance(row, str):
        return Example(error=row)
    category = _cell(row, "category")
    example = Example(category=str(category) if category else None)
    prompt = _cell(row, prompt_column)
    reference = _cell(row, reference_column) if reference_column else None
    if isinstance(prompt, list) and prompt and all(isinstance(turn, str) for turn in prompt):
        # A user's turns, as in Spec-Bench. The first is answered, so the first reference applies.
        prompt, reference = (
            prompt[0],
            reference[0] if isinstance(reference, list) and reference else reference,
        )
    references = reference if isinstance(reference, list) else [reference]
    example.references = [str(each) for each in references if each not in (None, "")]

    if prompt is None or prompt == [] or (isinstance(prompt, str) and not prompt.strip()):
        example.error = "the prompt is empty"
    elif isinstance(prompt, list) and all(map(_is_message, prompt)):
        example.prompt = [{"role": each["role"], "content": each["content"]} for each in prompt]
    elif isinstance(prompt, list | dict | bytes):
        example.error = "the prompt is neither text nor a list of messages with role and content"
    else:
        example.prompt = str(prompt)
    return example


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(
        isinstance(value.get(key), str) for key in ("role", "content")
    )
