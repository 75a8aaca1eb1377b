"""What the chat writes to the terminal. No text that passes through here can drive it."""

import os
import sys
from dataclasses import dataclass

from hf_ahsd.cli.shared import printable
from hf_ahsd.server.choice import Piece
from hf_ahsd.stats import AHSDStats, Origin

_DIM, _GREEN, _YELLOW, _MAGENTA = "2", "32", "33", "35"
_COLOURS: dict[Origin | None, str] = {"accepted": _GREEN, "relaxed": _YELLOW, "bypassed": _MAGENTA}


@dataclass
class Screen:
    """Answers go to the standard output, and all else to the standard error."""

    shows_draft: bool
    shows_speed: bool
    legend = (
        "Green tokens were guessed right. Yellow ones are near-ties, and magenta ones bypassed."
    )
    _kind: str | None = None

    def note(self, text: str) -> None:
        if text := text.strip():
            print(
                _styled(printable(text), [_DIM], sys.stderr.isatty()), file=sys.stderr, flush=True
            )

    def show(self, pieces: list[Piece], origin: Origin | None) -> list[Piece]:
        """Returns the pieces."""
        for kind, text, _ in pieces:
            self._begin(kind)
            colour = _COLOURS.get(origin) if self.shows_draft else None
            styles = [each for each in (_DIM * (kind == "reasoning"), colour) if each]
            file = sys.stderr if kind == "reasoning" else sys.stdout
            text = printable(text.replace("\r\n", "\n"))
            print(_styled(text, styles, file.isatty()), end="", file=file, flush=True)
        return pieces

    def end_answer(self) -> None:
        self._begin(None)
        print("\n", flush=True)

    def speed(self, stats: AHSDStats, seconds: float) -> None:
        if not self.shows_speed:
            return
        if stats.fallback:
            self.note(f"{seconds:.1f} s, decoded by transformers, because {stats.fallback}.")
            return
        guessed = stats.accepted + stats.relaxed + stats.bypassed
        self.note(
            f"{stats.new_tokens} tokens in {seconds:.1f} s: {stats.new_tokens / seconds:.1f} "
            f"tokens/s. {guessed} were guessed. {stats.prompt_tokens} prompt tokens were read."
        )

    def _begin(self, kind: str | None) -> None:
        if kind != self._kind and kind == "reasoning":
            self.note("Thinking...")
        elif kind != self._kind and self._kind == "reasoning":
            print(file=sys.stderr)
            self.note("...done thinking.")
        self._kind = kind


def _styled(text: str, styles: list[str], is_terminal: bool) -> str:
    if not styles or not is_terminal or os.environ.get("NO_COLOR"):
        return text
    return f"\x1b[{';'.join(styles)}m{text}\x1b[0m"
