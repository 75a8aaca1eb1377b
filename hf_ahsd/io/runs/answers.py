"""Which stored answer belongs to which row of the data, and the line that each row gets."""

from collections.abc import Sequence
from typing import NamedTuple

from hf_ahsd.io.data.examples import Example
from hf_ahsd.io.runs.entries import Entry
from hf_ahsd.io.runs.journal import Journal, StoredRun, shortened
from hf_ahsd.io.runs.keys import KEY, content_keys
from hf_ahsd.support.aliases import Json

_OUTCOME = ("text", "tokens", "finish_reason", "stats", "error")


class OutputLine(NamedTuple):
    """One line of the output."""

    row: int
    sample: int
    #: Stands for the prompt and the sample, and stays the same when other rows come and go.
    content: str


class Answers:
    """The answers in an open journal."""

    def __init__(
        self, journal: Journal, stored: StoredRun | None, examples: Sequence[Example]
    ) -> None:
        self._journal, self._examples, settings = journal, examples, journal.run.settings
        self._samples = settings["n"] or 1
        self._outcome = [*_OUTCOME, *["logprobs"] * bool(settings["logprobs"])]
        self._check_fields(settings["keep_columns"] or ())
        places = [(row, sample) for row in range(len(examples)) for sample in range(self._samples)]
        contents = content_keys([examples[row].prompt, sample] for row, sample in places)
        self.places = [OutputLine(*place, key) for place, key in zip(places, contents, strict=True)]
        if stored is not None:
            _give_keys(journal, stored)

    def missing(self) -> list[OutputLine]:
        return [place for place in self.places if self._stored(place) is None]

    def add(self, place: OutputLine, process: int, outcome: Json) -> None:
        key = _key(self._journal.run, place.content, outcome.get("finish_reason") == "length")
        entry = {"process": process, **dict.fromkeys(self._outcome), **outcome, KEY: key}
        self._journal.add(self._line(place, entry))

    def arrange(self) -> list[Entry]:
        """Put the output in the data's order, and return its lines."""
        stored = ((place, self._stored(place)) for place in self.places)
        lines = [self._line(place, entry) for place, entry in stored if entry is not None]
        self._journal.arrange(lines)
        return lines

    def _stored(self, place: OutputLine) -> Entry | None:
        run, entries = self._journal.run, self._journal.entries
        ended = entries.get(_key(run, place.content, is_cut=False))
        if ended is not None and len(ended.get("tokens") or ()) <= run.settings["max_new_tokens"]:
            return ended
        return entries.get(_key(run, place.content, is_cut=True))

    def _line(self, place: OutputLine, entry: Entry) -> Entry:
        """What the data says comes from the data as it is now."""
        example = self._examples[place.row]
        line: Entry = {"index": place.row} | ({"sample": place.sample} if self._samples > 1 else {})
        line |= {self._field_for(column): value for column, value in example.kept.items()}
        line["prompt"] = shortened(example.prompt) if entry["error"] else example.prompt
        return line | {k: v for k, v in self._answer_in(entry).items() if k not in line}

    def _answer_in(self, entry: Entry) -> Entry:
        """An entry's outcome, and what the user has added after that.

        All that stands before came from a row, which may have been another with the same prompt.
        """
        names, own = list(entry), {"process", *self._outcome}
        last = max(at for at, name in enumerate(names) if name in own)
        return {k: v for k, v in entry.items() if k in (*own, KEY, *names[last:])}

    def _check_fields(self, columns: Sequence[str]) -> None:
        for column in columns:
            if (field := self._field_for(column)) != column and field in columns:
                raise ValueError(
                    f"--keep-columns would write both {column!r} and {field!r} as {field!r}, since "
                    f"the output has a {column!r} of its own. Rename one in the data."
                )

    def _field_for(self, column: str) -> str:
        is_taken = column in ("index", "sample", "prompt", "process", KEY, *self._outcome)
        return f"input_{column}" if is_taken else column


def _key(run: StoredRun, content: str, is_cut: bool) -> str:
    """An answer that has ended holds under any higher limit, and one that was cut off does not."""
    return run.key(content, run.settings["max_new_tokens"] if is_cut else None)


def _give_keys(journal: Journal, stored: StoredRun) -> None:
    entries = journal.keyless
    contents = content_keys([entry["prompt"], entry.get("sample", 0)] for entry in entries)
    for entry, content in zip(entries, contents, strict=True):
        is_full = len(entry["tokens"]) == stored.settings["max_new_tokens"]
        key = _key(stored, content, is_full and entry.get("finish_reason") != "stop")
        journal.entries[key] = entry | {KEY: key}
