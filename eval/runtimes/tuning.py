"""Finds the settings at which another runtime is fastest."""

from collections.abc import Callable, Sequence
from typing import Any

from eval.common import Tally, rotated

#: The tokens that a setting is judged by, and its seconds.
Trial = tuple[int, float]


class Tuner:
    """Saves each trial in one section of the results, so that a resumed run chooses the same."""

    def __init__(self, tally: Tally, section: str) -> None:
        self._tally, self.notes = tally, tally.results[section]

    def fastest(
        self,
        topic: str,
        settings: Sequence[str],
        cases: Sequence[Any],
        trial: Callable[[str, Any], Trial],
    ) -> str:
        """The settings take turns on each case."""
        trials = self.notes.setdefault(f"trials of {topic}", {setting: [] for setting in settings})
        for turn, case in enumerate(cases):
            for setting in rotated(settings, turn):
                if len(trials[setting]) <= turn:
                    trials[setting].append(trial(setting, case))
                    self._tally.save()

        def rate(setting: str) -> float:
            tokens, seconds = map(sum, zip(*trials[setting], strict=True))
            return tokens / seconds

        return max(settings, key=rate)
