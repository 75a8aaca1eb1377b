"""The parts of the method that `--compare` can switch off."""

from typing import NamedTuple


class Ablation(NamedTuple):
    meaning: str
    #: The changes to `AHSDConfig`.
    settings: dict[str, object]
    #: Whether it changes only how a budget is spent, and so would only repeat exact mode at 0.
    needs_budget: bool = False


ABLATIONS = {
    "bypass-only": Ablation("keeps no near-ties", {"relax": False}, True),
    "relax-only": Ablation("lets no token bypass verification", {"bypass": False}, True),
    "fixed-threshold": Ablation(
        "holds the threshold at 0.9, with no feedback", {"fixed_threshold": 0.9}, True
    ),
    "no-buckets": Ablation("verifies all rows of a batch in one pass", {"block_buckets": False}),
    "no-siblings": Ablation("verifies only the draft's first choices", {"siblings": False}),
    "no-lookup": Ablation("takes no guesses from the text so far", {"lookup": False}),
    "stock-draft": Ablation("runs the draft on its own forward", {"draft_precision": "stock"}),
}
