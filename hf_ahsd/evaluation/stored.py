"""Which stored outputs belong to which example and contender, and which are still to be made."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from hf_ahsd.evaluation.contenders import Contender, choose_contenders
from hf_ahsd.evaluation.methods import Method
from hf_ahsd.evaluation.metrics import TaskScorer
from hf_ahsd.evaluation.trial import entry_for
from hf_ahsd.io.data.examples import Example
from hf_ahsd.io.runs.entries import Entry
from hf_ahsd.io.runs.journal import Journal, StoredRun
from hf_ahsd.io.runs.keys import KEY, content_keys
from hf_ahsd.support.aliases import Json


class Work(NamedTuple):
    contenders: tuple[str, ...]
    #: Each with its number.
    examples: list[tuple[int, Example]]


class StoredOutputs:
    """The outputs in an open journal. Those that no contender wants go under "unused_outputs"."""

    def __init__(
        self, journal: Journal, stored: StoredRun | None, examples: Sequence[Example]
    ) -> None:
        self._journal, self._examples = journal, examples
        self._keys = list(map(journal.run.key, content_keys(each.prompt for each in examples)))
        if stored is not None:
            _give_keys(journal, stored)

    def arrange(self, contenders: Sequence[Contender], scorer: TaskScorer | None) -> list[Entry]:
        """Put the entries in the data's order, and return them. A `scorer` scores them anew."""
        entries = []
        for number, (key, example) in enumerate(zip(self._keys, self._examples, strict=True)):
            if (entry := self._journal.entries.get(key)) and not entry["error"]:
                entry = entry | entry_for(number, example) | _sorted_outputs(entry, contenders)
                if scorer is not None:
                    for output in entry["outputs"].values():
                        output["scores"] = scorer(output["text"], example.references)
                self._journal.entries[key] = entry
            entries += [entry] if entry else []
        self._journal.arrange(entries)
        return entries

    def own_share(self, contenders: Sequence[Contender]) -> list[Work]:
        """What this process has to run. An added contender gets the same batches as the others."""
        names, fresh, begun = tuple(each.name for each in contenders), [], defaultdict(list)
        for number, key in enumerate(self._keys):
            item = number, self._examples[number]
            if (entry := self._journal.entries.get(key)) is None:
                fresh.append(item)
            elif missing := tuple(name for name in names if name not in entry["outputs"]):
                begun[missing, entry["batch"]].append(item)
        share = self._journal.share_of([Work(key[0], items) for key, items in begun.items()])
        fresh = self._journal.share_of(fresh)
        return [Work(names, fresh), *share] if fresh else share

    def add(self, entry: Entry) -> None:
        key = self._keys[entry["index"]]
        if (earlier := self._journal.entries.get(key)) is not None:
            if entry["error"]:
                raise ValueError(f"Example {entry['index']} has run before. {entry['error']}")
            added = {name: x | {"timed_apart": True} for name, x in entry["outputs"].items()}
            entry = earlier | {"outputs": earlier["outputs"] | added}
        elif not entry["error"]:  # numbers change with the data
            entry = entry | {"batch": self._keys[entry["batch"]]}
        self._journal.add(entry | {KEY: key})

    def check_comparable(self, work: Sequence[Work], where: Json) -> None:
        """`where` has the hardware and the models that are about to run."""
        entries, chosen = self._journal.entries, where["models"]["chosen_draft"]
        for entry in filter(None, map(entries.get, self._keys)):
            if (earlier := entry.get("models", {}).get("chosen_draft")) not in (None, chosen):
                raise ValueError(
                    f"This run was begun with the draft {earlier}, and now {chosen} was chosen. "
                    "Run it again when the first can be loaded, or choose another --output."
                )
        for number, _ in (item for each in work for item in each.examples):
            hardware = entries.get(self._keys[number], where)["hardware"]
            if hardware != where["hardware"]:
                raise ValueError(
                    f"The other contenders were timed on {hardware}, and a new one cannot be "
                    f"compared with them on {where['hardware']}. Choose another --output."
                )


def _sorted_outputs(entry: Entry, contenders: Sequence[Contender]) -> Entry:
    every = [*entry.get("unused_outputs", ()), *entry["outputs"].values()]
    by_key = {output["contender_key"]: output for output in every}
    wanted = {each.name: by_key.pop(each.key) for each in contenders if each.key in by_key}
    return {"outputs": wanted, "unused_outputs": list(by_key.values())}


def _give_keys(journal: Journal, stored: StoredRun) -> None:
    if not (entries := journal.keyless):
        return
    budgets, compare = stored.settings["max_divergence"], stored.settings["compare"]
    base = Method().changed(max_regret=stored.settings.get("max_regret"))
    contenders = choose_contenders(budgets, compare, has_draft=True, base=base)
    for entry, content in zip(entries, content_keys(e["prompt"] for e in entries), strict=True):
        for each in contenders:
            entry["outputs"][each.name]["contender_key"] = each.key
        key = stored.key(content)
        journal.entries[key] = entry | {KEY: key}
