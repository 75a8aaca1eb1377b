"""Turns the rows of a file or a data set into examples."""

import dataclasses
import hashlib
import itertools
import json
import os
import shlex
import string
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hf_ahsd.data.data_sets import read_data_set, rows_of
from hf_ahsd.data.files import TEXT_SUFFIXES, WORKBOOK_SUFFIXES, format_of, read_file
from hf_ahsd.data.records import (
    TOO_DEEP,
    Chat,
    Record,
    as_prompt,
    cell,
    is_too_deep,
    normalized,
    with_numbers,
)

_USUAL_COLUMNS = ("prompt", "question", "messages", "turns", "instruction", "text", "input")
_SECOND_HALVES = ("input", "context")  # of an instruction, in the Alpaca and Dolly formats
_FILE_SUFFIXES = (*TEXT_SUFFIXES, *WORKBOOK_SUFFIXES, ".parquet")


@dataclass(frozen=True)
class Source:
    #: A path, a Hub id, or rows in memory.
    data: Any
    prompt_column: str | None = None
    reference_column: str | None = None
    limit: int | None = None
    split: str | None = None
    subset: str | None = None
    encoding: str | None = None
    #: Keep only the rows of this category, where rows have one.
    category: str | None = None
    #: The prompt, with columns in braces.
    template: str | None = None
    keep_columns: Sequence[str] | None = None

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "Source":
        given = {field.name: options.get(field.name) for field in dataclasses.fields(cls)}
        data = given.pop("data")
        return cls(os.fspath(data) if isinstance(data, os.PathLike) else data, **given)

    @property
    def name(self) -> str:
        return self.data if isinstance(self.data, str) else "The data"


@dataclass
class Example:
    prompt: str | Chat = ""
    references: list[str] = field(default_factory=list)
    category: str | None = None
    #: Why the row cannot be run.
    error: str | None = None
    kept: dict[str, Any] = field(default_factory=dict)


class Examples(list[Example]):
    #: The columns that the prompts came from.
    columns: Sequence[str] = ()


def read_examples(source: Source) -> Examples:
    """Blank rows are skipped. Any other bad row stays, with its cause."""
    named = _template_columns(source) or list(filter(None, [source.prompt_column]))
    records = _read_records(source, named or _USUAL_COLUMNS)
    if source.category is not None:
        records = (
            record
            for record in records
            if isinstance(record, str) or record.get("category", source.category) == source.category
        )
    rows = list(itertools.islice(records, source.limit))
    if not rows:
        raise ValueError(f"{source.name} is empty: it has no rows.")
    columns = list(dict.fromkeys(name for row in rows if isinstance(row, dict) for name in row))
    if not columns:
        raise ValueError(f"{source.name} has no readable row: {rows[0]}.")

    def choose(wanted: Sequence[str], flag: str) -> str:
        known = set(map(normalized, columns))
        for name in wanted:
            if normalized(name) in known or normalized(name.partition(".")[0]) in known:
                return name
        raise ValueError(
            f"{source.name} has no column {' or '.join(map(repr, wanted))}. "
            f"Its columns are {', '.join(map(repr, columns))}. Name one with {flag}."
        )

    flag = "--prompt-column" if source.template is None else "--template"
    usual = columns if len(columns) == 1 else _USUAL_COLUMNS
    used = [choose([name], flag) for name in named] or [choose(usual, flag)]
    for name in source.keep_columns or ():
        choose([name], "--keep-columns")
    if source.reference_column:
        choose([source.reference_column], "--reference-column")
    if source.template is None:
        _warn_of_second_half(source, used[0], rows)
    examples = Examples(_as_example(row, used[0], source) for row in rows)
    examples.columns = used
    return examples


def fingerprint(examples: Sequence[Example]) -> str:
    digest = hashlib.sha256()
    for each in examples:
        # The first release hashed these four, and its runs have to resume.
        parts = [each.prompt, each.references, each.category, each.error]
        digest.update(json.dumps([*parts, each.kept] if each.kept else parts).encode())
    return digest.hexdigest()


def _read_records(source: Source, wanted: Sequence[str]) -> Iterable[Record]:
    def refuse(kind: str, *names: str) -> None:
        if given := [name for name in names if getattr(source, name)]:
            raise ValueError(f"--{given[0]} does not apply to {source.name}, which is {kind}.")

    if not isinstance(source.data, str):
        refuse("in memory", "subset", "encoding")
        if not isinstance(source.data, Iterable) or hasattr(source.data, "iloc"):
            raise ValueError("data must be a path, a Hub id, a `datasets.Dataset` or a list.")
        return rows_of(source.data, source.split)
    path = Path(source.data)
    if not path.is_file():
        is_local = format_of(path) in _FILE_SUFFIXES or path.is_absolute()
        if is_local and not path.exists() and not source.data.startswith("https://"):
            raise ValueError(f"{path} does not exist.")
        refuse("no text file", "encoding")
        return read_data_set(source.data, source.subset, source.split)
    if (kind := format_of(path)) not in _FILE_SUFFIXES:
        raise ValueError(f"{path} is not one of {', '.join(_FILE_SUFFIXES)}, compressed or not.")
    refuse("a file", "subset", *["split"] * (kind not in (*WORKBOOK_SUFFIXES, ".json")))
    refuse("no text file", *["encoding"] * (kind not in TEXT_SUFFIXES))
    if kind == ".parquet":
        return read_data_set(source.data, None, None)
    # The loaders in `datasets` guess types (007, NA, dates), and give up on the first bad line.
    return read_file(path, wanted, source.encoding, source.split)


def _template_columns(source: Source) -> list[str]:
    if source.template is None:
        return []
    if source.prompt_column:
        raise ValueError("Give either --template or --prompt-column.")
    try:
        fields = [each[1:] for each in string.Formatter().parse(source.template)]
        if any(name == "" or style or conversion for name, style, conversion in fields):
            raise ValueError("a field holds more or less than a column's name")
        if not (names := [name for name, _, _ in fields if name]):
            raise ValueError("it names no column")
    except ValueError as error:
        advice = "Write a column as {name}, and a brace as {{ or }}."
        raise ValueError(f"--template cannot be used: {error}. {advice}") from error
    return list(dict.fromkeys(names))


def _filled_template(template: str, row: dict[str, Any]) -> str | None:
    """Values are put in as text, and never read as a template themselves."""
    pieces, has_content = [], False
    for literal, name, _, _ in string.Formatter().parse(template):
        value = cell(row, name) if name else None
        if isinstance(value, list | dict):
            value = json.dumps(with_numbers(value), ensure_ascii=False, default=str)
        pieces += [literal, "" if value is None else str(value)]
        has_content |= bool(pieces[-1].strip())
    return "".join(pieces) if has_content else None


def _warn_of_second_half(source: Source, column: str, rows: Sequence[Record]) -> None:
    for name in _SECOND_HALVES if normalized(column) in ("instruction", "question") else ():
        if name != source.reference_column and any(cell(row, name) for row in rows):
            template = shlex.quote(f"{{{column}}} {{{name}}}")
            message = f"The prompts leave out the column {name!r}. To add it: --template {template}"
            warnings.warn(message, stacklevel=2)


def _as_example(row: Record, prompt_column: str, source: Source) -> Example:
    if isinstance(row, str):
        return Example(error=row)
    if is_too_deep(row):
        return Example(error=TOO_DEEP)
    category = cell(row, "category")
    example = Example(category=str(category) if category else None)
    kept = {name: with_numbers(cell(row, name)) for name in source.keep_columns or ()}
    example.kept = json.loads(json.dumps(kept, default=str))
    prompt = cell(row, prompt_column)
    prompt = prompt if source.template is None else _filled_template(source.template, row)
    reference = cell(row, source.reference_column) if source.reference_column else None
    if isinstance(prompt, list) and prompt and all(isinstance(turn, str) for turn in prompt):
        # A user's turns, as in Spec-Bench. The first is answered, so the first reference applies.
        prompt = prompt[0]
        reference = reference[0] if isinstance(reference, list) and reference else reference
    references = reference if isinstance(reference, list) else [reference]
    example.references = [str(each) for each in references if each not in (None, "")]
    try:
        example.prompt = as_prompt(prompt)
    except ValueError as error:
        example.error = str(error)
    return example
