"""Takes the most promising draft that can be had, says so once, and keeps it for the model."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ahsd.config import MTP_DRAFT, NO_DRAFT
from hf_ahsd.drafts.auto.candidates import STRANGER, WINNER, Candidate, list_candidates
from hf_ahsd.drafts.auto.known import ASSISTANT
from hf_ahsd.drafts.loading import Draft, draft_for, load_own_tokenizer
from hf_ahsd.drafts.mapping.tokenizers import TokenizerPair
from hf_ahsd.quantize.layers import precision_of
from hf_ahsd.support.devices import execution_device
from hf_ahsd.support.locks import fork_safe_lock
from hf_ahsd.support.memo import Memo
from hf_ahsd.support.memory import free_memory_beside
from hf_ahsd.support.model_kinds import has_cross_attention, unwrap

_WORTH_A_DRAFT = 1.15  # it costs memory and reads every prompt, and the gain is only an estimate
_SHARE_OF_FREE = 0.7  # the rest is for keys, values and activations

_logger = logging.getLogger("hf_ahsd")
_lock = fork_safe_lock()


class DraftPreferences(NamedTuple):
    """What a caller has said that bears on the choice."""

    may_download: bool = True
    #: The draft that a profile brings. No other is then considered.
    winner: str | None = None
    draft_precision: str = "auto"
    #: Whether calls share their passes, which Gemma 4's assistants cannot.
    batches_calls: bool = False


class Choice(NamedTuple):
    draft: Draft
    #: The target's and the draft's, if they differ.
    tokenizers: TokenizerPair | None
    explanation: str


@dataclass
class _Kept:
    """The choices for one model, as long as it stays on its device and in its precision."""

    choices: dict[tuple[DraftPreferences, bool], Choice] = field(default_factory=dict)
    said: set[str] = field(default_factory=set)


_KEPT = Memo[_Kept]()


class Unavailable(Exception):
    """Says why a candidate cannot be used, in words that follow its name."""


def choose_draft(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, preferences: DraftPreferences
) -> Choice:
    model = unwrap(model)
    state, key = (model.device, model.dtype, precision_of(model)), (preferences, tokenizer is None)
    with _lock:
        kept = _KEPT.get(model, _Kept, state)
        if key not in kept.choices:
            kept.choices[key] = _Chooser(model, tokenizer, preferences, kept).choose()
        return kept.choices[key]


def available_drafts(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Iterator[Draft]:
    """All that could gain at all, for a race. Each is loaded when its turn comes."""
    model = unwrap(model)
    chooser = _Chooser(model, tokenizer, DraftPreferences(), _Kept())
    for candidate in list_candidates(model):
        if candidate.speedup > 1:
            try:
                yield chooser.load(candidate, f"AHSD races {_describe(candidate)}.")
            except Unavailable as reason:
                _logger.warning("AHSD leaves out %s, since it %s.", candidate.name, reason)


class _Chooser:
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        preferences: DraftPreferences,
        kept: _Kept,
    ) -> None:
        self._model, self._preferences, self._kept = model, preferences, kept
        self._may_download = preferences.may_download and not constants.HF_HUB_OFFLINE
        self._given_tokenizer = tokenizer

    @functools.cached_property
    def _tokenizer(self) -> PreTrainedTokenizerBase:
        """The target's. It is read only once a draft is to be loaded."""
        if has_cross_attention(self._model):  # which takes only a draft with its own tokenizer
            return None
        return self._given_tokenizer or _find_tokenizer(self._model)

    def choose(self) -> Choice:
        passed_over = ""
        for candidate in self._candidates():
            why = "" if candidate.kind is WINNER else ", since it is expected to be fastest"
            explanation = f"{passed_over}AHSD drafts with {_describe(candidate)}{why}."
            if candidate.known and not candidate.known.was_run:
                explanation += " The authors of hf_ahsd have not run this draft."
            try:
                draft = self.load(candidate, explanation)
            except Unavailable as reason:
                passed_over += f"AHSD passed over {candidate.name}, since it {reason}. "
            else:
                tokenizers = None if draft.tokenizer is None else (self._tokenizer, draft.tokenizer)
                return Choice(draft, tokenizers, explanation)
        if passed_over:
            explanation = f"{passed_over}It drafts by lookup alone."
        elif self._preferences.winner:
            explanation = f"AHSD drafts by lookup alone, {WINNER.description}."
        else:
            explanation = "AHSD drafts by lookup alone, since no draft is expected to pay here."
        self._say(explanation)
        return Choice(Draft(NO_DRAFT, None), None, explanation)

    def load(self, candidate: Candidate, announcement: str) -> Draft:
        """Loads a candidate, with the announcement before any download.

        Raises only `Unavailable`.
        """
        if candidate.kind is STRANGER and self._tokenizer is None:
            raise Unavailable("needs the model's tokenizer (pass `tokenizer`)")
        draft = self._loaded_before(candidate) or self._read(candidate, announcement)
        self._say(announcement)
        return draft

    def _candidates(self) -> list[Candidate]:
        found = list_candidates(self._model, self._preferences.draft_precision)
        if (winner := self._preferences.winner) is None:
            able = (
                x for x in found if not (x.kind is ASSISTANT and self._preferences.batches_calls)
            )
            return [each for each in able if each.speedup >= _WORTH_A_DRAFT]
        listed = next((each for each in found if each.name == winner), Candidate(winner, WINNER))
        return [] if winner == NO_DRAFT else [listed._replace(kind=WINNER)]

    def _loaded_before(self, candidate: Candidate) -> Draft | None:
        drafts = (choice.draft for choice in self._kept.choices.values())
        return next((each for each in drafts if each.name == candidate.name), None)

    def _read(self, candidate: Candidate, announcement: str) -> Draft:
        device = execution_device(self._model)
        # On a CPU an int8 copy runs, so the checkpoint's own precision takes the least memory.
        dtype = "auto" if device.type == "cpu" else self._model.dtype
        arguments = candidate.name, self._model, self._tokenizer, dtype
        try:
            if candidate.memory > (room := _SHARE_OF_FREE * free_memory_beside(self._model)):
                need, room = candidate.memory / 1e9, room / 1e9
                raise Unavailable(f"needs {need:.2g} GB of memory, and {room:.2g} GB can be spared")
            # A download that was cut off leaves some of the files, which fail in many ways.
            is_local = candidate.name == MTP_DRAFT or Path(candidate.name).exists()
            with contextlib.suppress(*(() if is_local else (OSError, ValueError))):
                return draft_for(*arguments, local_files_only=True)
            if not self._may_download:
                raise Unavailable("is not on this machine, and may not be downloaded")
            self._say(announcement, " It is being downloaded.")
            return draft_for(*arguments)
        except Unavailable:
            raise
        except Exception as error:  # whatever the network, the disk or the files do, we can go on
            cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
            raise Unavailable(f"could not be loaded ({cause})") from error

    def _say(self, message: str, postscript: str = "") -> None:
        if message not in self._kept.said:
            self._kept.said.add(message)
            _logger.warning("%s%s", message, postscript)


def _describe(candidate: Candidate) -> str:
    return f"{candidate.name}, {candidate.kind.description}"


def _find_tokenizer(model: PreTrainedModel) -> PreTrainedTokenizerBase | None:
    """The one beside the model's files, if it is on this machine."""
    with contextlib.suppress(Exception):
        options = {"local_files_only": True, "trust_remote_code": False}
        return load_own_tokenizer(model.name_or_path, **options)
    return None
