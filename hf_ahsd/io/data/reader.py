"""Reads a file or a data set, and finds the columns that hold its examples."""

import dataclasses
import glob
import itertools
import os
import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from hf_ahsd.io.data.data_sets import files_by_split, read_data_set, rows_in_memory, select
from hf_ahsd.io.data.examples import Examples, Layout, as_example
from hf_ahsd.io.data.files import (
    FILE_SUFFIXES,
    TEXT_SUFFIXES,
    WORKBOOK_SUFFIXES,
    format_of,
    read_file,
)
from hf_ahsd.io.data.records import Record, cell, normalized
from hf_ahsd.support.aliases import Arguments

_USUAL_COLUMNS = ("prompt", "question", "messages", "turns", "instruction", "text", "input")
_SYSTEM_COLUMNS = ("system", "system_prompt")
#: Columns that make one prompt together, in this order, as in Alpaca, Dolly and SQuAD.
_PARTS = {
    "instruction": ("instruction", "input", "context"),
    "question": ("instruction", "input", "context", "question"),
}


@dataclass(frozen=True)
class Source:
    #: A path, a pattern, a Hub id, a list of `Path`s, or rows in memory.
    data: object
    prompt_column: str | None = None
    reference_column: str | None = None
    #: An empty name leaves out a column that would be taken for the system prompt.
    system_column: str | None = None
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
    def from_options(cls, options: Arguments) -> "Source":
        given = {field.name: options.get(field.name) for field in dataclasses.fields(cls)}
        data = given.pop("data")
        return cls(os.fspath(data) if isinstance(data, os.PathLike) else data, **given)

    @property
    def name(self) -> str:
        return self.data if isinstance(self.data, str) else "The data"

    def files(self) -> list[Path]:
        """The files of a list or a pattern. A name that exists is no pattern."""
        names = []
        if isinstance(self.data, str) and _is_pattern(self.data):
            names = [self.data]
        elif isinstance(self.data, list | tuple) and all(map(_is_path, self.data)):
            names = list(map(os.fspath, self.data))
        return list(dict.fromkeys(path for name in names for path in _matches(name)))


def read_examples(source: Source) -> Examples:
    """Blank rows are skipped. Any other bad row stays, with its cause."""
    files = source.files()
    examples = _read_files(source, files) if files else _read_one(source)
    if not examples:
        raise ValueError(f"{source.name} is empty: it has no rows.")
    return examples


def _read_files(source: Source, files: list[Path]) -> Examples:
    """One after the other. Each has its own format and columns."""
    examples = Examples()
    for path in files:
        if (left := source.limit and source.limit - len(examples)) == 0:
            break
        own = _read_one(dataclasses.replace(source, data=str(path), limit=left))
        for example in own:
            example.error = example.error and f"{path.name}: {example.error}"
        examples += own
        examples.columns = list(dict.fromkeys([*examples.columns, *own.columns]))
    return examples


def _read_one(source: Source) -> Examples:
    named = _template_columns(source) or list(filter(None, [source.prompt_column]))
    records = _read_records(source, named or _USUAL_COLUMNS)
    if source.category is not None:
        records = (
            record
            for record in records
            if isinstance(record, str) or record.get("category", source.category) == source.category
        )
    if not (rows := list(itertools.islice(records, source.limit))):
        return Examples()
    layout = _find_layout(source, named, rows)
    examples = Examples(as_example(row, layout) for row in rows)
    examples.columns = [*filter(None, [layout.system]), *layout.parts]
    return examples


def _is_path(value: object) -> bool:
    """Text in a list is a prompt."""
    return isinstance(value, os.PathLike)


def _is_pattern(name: str) -> bool:
    return glob.has_magic(name) and "://" not in name and not Path(name).exists()


def _matches(name: str) -> list[Path]:
    found = glob.glob(name if _is_pattern(name) else glob.escape(name), recursive=True)  # noqa: PTH207
    if not found:
        raise ValueError(f"{name} does not exist, and matches no file.")
    return sorted(map(Path, found))


def _find_layout(source: Source, named: list[str], rows: list[Record]) -> Layout:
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

    def filled(names: Sequence[str], *taken: str | None) -> list[str]:
        free = [name for name in names if name not in map(normalized, filter(None, taken))]
        return [name for name in free if any(cell(row, name) not in (None, "") for row in rows)]

    reference = source.reference_column or None
    flag = "--prompt-column" if source.template is None else "--template"
    if parts := [choose([name], flag) for name in named]:
        prompt = parts[0]
    else:
        prompt = choose(columns if len(columns) == 1 else _USUAL_COLUMNS, flag)
        parts = filled(_PARTS.get(prompt, ()), reference, source.system_column)
        parts = parts if prompt in parts else [prompt]
    if (system := source.system_column) is None:
        system = next(iter(filled(_SYSTEM_COLUMNS, reference, *parts)), None)
    return Layout(
        prompt,
        parts,
        source.template,
        system=choose([system], "--system-column") if system else None,
        reference=reference and choose([reference], "--reference-column"),
        kept=[choose([name], "--keep-columns") for name in source.keep_columns or ()],
    )


def _read_records(source: Source, wanted: Sequence[str]) -> Iterable[Record]:
    def refuse(kind: str, *names: str) -> None:
        if given := [name for name in names if getattr(source, name)]:
            raise ValueError(f"--{given[0]} does not apply to {source.name}, which is {kind}.")

    def read(path: Path, part: str | None = None) -> Iterable[Record]:
        refuse("no text file", *["encoding"] * (format_of(path) not in TEXT_SUFFIXES))
        if format_of(path) == ".parquet":
            return read_data_set(str(path), None, None)
        # The loaders in `datasets` guess types (007, NA, dates), and give up on the first bad line.
        return read_file(path, wanted, source.encoding, part)

    if not isinstance(source.data, str):
        refuse("in memory", "subset", "encoding")
        return rows_in_memory(source.data, source.split)
    if (path := Path(source.data)).is_file():
        if (kind := format_of(path)) not in FILE_SUFFIXES:
            raise ValueError(f"{path} is not one of {', '.join(FILE_SUFFIXES)}, compressed or not.")
        refuse("a file", "subset", *["split"] * (kind not in (*WORKBOOK_SUFFIXES, ".json")))
        return read(path, source.split)
    if path.is_dir() and (splits := files_by_split(path, source.subset)):
        return select(splits, source.split, lambda files: [r for f in files for r in read(f)])
    is_local = format_of(path) in FILE_SUFFIXES or path.is_absolute()
    if is_local and not path.exists() and not source.data.startswith("https://"):
        raise ValueError(f"{path} does not exist.")
    refuse("no text file", "encoding")
    return read_data_set(source.data, source.subset, source.split)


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
