"""A target with its draft and its tokenizer, loaded by name unless they come loaded."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from hf_ahsd.config import AUTO_DRAFT, SELF_DRAFT
from hf_ahsd.drafts.auto.chooser import DraftPreferences, choose_draft
from hf_ahsd.drafts.loading import Draft, draft_for
from hf_ahsd.drafts.sources.base import DraftSource
from hf_ahsd.drafts.sources.resolve import resolve_source
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.frontend.bulk.collator import pad_prompts
from hf_ahsd.frontend.inputs import check_prompt
from hf_ahsd.frontend.stopping import AnswerStops
from hf_ahsd.io.data.records import Chat
from hf_ahsd.io.loading.prompting import Prompting
from hf_ahsd.io.loading.setup import Setup
from hf_ahsd.io.loading.target import load_target
from hf_ahsd.quantize.loading import Checkpoint
from hf_ahsd.support.aliases import Keywords
from hf_ahsd.support.model_kinds import unwrap
from hf_ahsd.support.pretrained import find_file, is_speech_model
from hf_ahsd.support.tokens import as_token_set

#: These override a model's generation config. Its stop strings apply as those of --stop do.
ONE_ANSWER: dict[str, Any] = {"num_beams": 1, "num_return_sequences": 1, "stop_strings": None}


@dataclass
class Pair:
    model: PreTrainedModel
    #: What to pass as `assistant_model`: a model, "auto", "self" or None.
    draft: Any
    tokenizer: PreTrainedTokenizerBase
    setup: Setup
    #: Only if it differs from the target's.
    draft_tokenizer: Any = None
    #: The name of the draft, if `auto` or a profile chose it.
    chosen_draft: str | None = None

    def __post_init__(self) -> None:
        stops = self.model.generation_config.stop_strings or []
        context, stops = model_info(self.model).context, [stops] if type(stops) is str else stops
        self.prompting = Prompting(self.tokenizer, self.setup, context, stops)
        #: Those of the model, of the tokenizer and of the chat template, which often disagree.
        self.end_tokens = self.prompting.end_tokens | as_token_set(
            self.model.generation_config.eos_token_id
        )

    @classmethod
    def load(
        cls, setup: Setup, default_device: str | None = None, adapters: Sequence[str] = ()
    ) -> "Pair":
        """`adapters` are loaded side by side, for calls that pick among them."""
        tokenizer, model = tokenizer_of(setup), setup.model
        if isinstance(model, str):
            device = choose_device(setup, default_device)
            model = load_target(setup, setup.dtype, device, setup.target_precision, adapters)
            if is_speech_model(model.config):
                raise ValueError(f"{setup.model} takes audio, and the commands give only text.")
        return cls(model, None, tokenizer, setup).with_draft(setup.draft)

    def with_draft(self, draft: Any) -> "Pair":
        """`draft` is a name, a loaded `Draft`, or what `assistant_model` takes."""
        setup = self.setup
        if isinstance(draft, str) and draft != AUTO_DRAFT:
            trust = setup.trust_remote_code
            draft = draft_for(
                draft, self.model, self.tokenizer, setup.dtype, trust_remote_code=trust
            )
        if isinstance(draft, Draft):
            return Pair(self.model, draft.model, self.tokenizer, setup, draft.tokenizer)
        return Pair(self.model, draft, self.tokenizer, setup)

    def with_choice_made(self, winner: str | None) -> "Pair":
        """The pair with the draft that a call would choose, for contenders that cannot choose."""
        is_auto = self.draft == AUTO_DRAFT
        if not (is_auto or (winner and self.draft is None)):
            return self
        draft = choose_draft(self.model, self.tokenizer, DraftPreferences(is_auto, winner)).draft
        return dataclasses.replace(self.with_draft(draft), chosen_draft=draft.name)

    @property
    def draft_arguments(self) -> Keywords:
        """What `generate` needs in order to use the draft, or to choose one."""
        arguments = {"assistant_model": self.draft, "assistant_tokenizer": self.draft_tokenizer}
        if self.draft_tokenizer is not None or self.draft in (AUTO_DRAFT, None):
            arguments["tokenizer"] = self.tokenizer
        return {name: value for name, value in arguments.items() if value is not None}

    @property
    def decoding_arguments(self) -> Keywords:
        """What plain `generate` takes too, apart from `stopping`."""
        arguments = {
            **ONE_ANSWER,
            "max_new_tokens": self.setup.max_new_tokens,
            "eos_token_id": sorted(self.end_tokens) or None,
        } | self.setup.sampling
        if self.setup.temperature and self.model.generation_config.top_k is None:
            arguments.setdefault("top_k", 0)  # or transformers would keep only 50 tokens
        return arguments

    def stopping(self, inputs: dict[str, Tensor]) -> Keywords:
        """The arguments with which `generate` ends an answer to these inputs at --stop."""
        if (criteria := self.prompting.stop_criteria) is None:
            return {}
        return {"stopping_criteria": [AnswerStops(criteria, self._answer_start(inputs))]}

    @property
    def source(self) -> DraftSource:
        """What drafts. While `auto` has not chosen, that is lookup."""
        tokenizers = (
            None if self.draft_tokenizer is None else (self.tokenizer, self.draft_tokenizer)
        )
        return resolve_source(self.draft, tokenizers)

    def encode(self, prompt: str | Chat) -> list[int]:
        """Raises ValueError for a prompt that the model cannot take."""
        tokens = self.prompting.encode(prompt)
        check_prompt(self.model, len(tokens))
        return tokens

    def decode(self, prompt: list[int], tokens: list[int]) -> str:
        """The answer up to the first stop string, and without it."""
        continues = not (self.prompting.has_template or self.model.config.is_encoder_decoder)
        return self.prompting.decode(prompt if continues else [], tokens)

    def finish_reason(self, tokens: list[int]) -> Literal["stop", "length"]:
        """An answer that the limit or a full context has cut off ends for its length."""
        forces_end = self.model.generation_config.forced_eos_token_id is not None
        if tokens[-1] in self.end_tokens:
            return "length" if forces_end and len(tokens) == self.setup.max_new_tokens else "stop"
        return "stop" if self.prompting.ends_in_stop(tokens) else "length"

    def inputs(self, prompts: list[list[int]], pad_token: int = 0) -> dict[str, Tensor]:
        return pad_prompts(self.model, prompts, pad_token)

    def new_tokens(self, sequences: Tensor, inputs: dict[str, Tensor]) -> list[list[int]]:
        return sequences[:, self._answer_start(inputs) :].tolist()

    def _answer_start(self, inputs: dict[str, Tensor]) -> int:
        return 1 if self.model.config.is_encoder_decoder else inputs["input_ids"].shape[1]


def tokenizer_of(setup: Setup) -> Any:
    if setup.tokenizer is not None and not isinstance(setup.tokenizer, str):
        if not hasattr(setup.tokenizer, "get_added_vocab"):
            raise ValueError(
                f"A {type(setup.tokenizer).__name__} has no chat template. Give the tokenizer's "
                "name, or load it with mistral_format=False."
            )
        return setup.tokenizer
    source, revision = setup.tokenizer_source
    tokenizer = Checkpoint(source, setup.trust_remote_code, revision=revision).tokenizer()
    if setup.adapter and setup.tokenizer is None:
        if template := find_file(setup.adapter, "chat_template.jinja"):
            tokenizer.chat_template = template.read_text(encoding="utf-8")
    return tokenizer


def choose_device(setup: Setup, default: str | None = None) -> torch.device:
    name = setup.device or default
    try:
        place = torch.device(name or torch.accelerator.current_accelerator(True) or "cpu")
        torch.empty(0, device=place)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"--device {name} cannot be used: {error}") from error
    if (setup.draft == SELF_DRAFT or setup.target_precision) and place.type != "cpu":
        option = (
            f"--target-precision {setup.target_precision}"
            if setup.target_precision
            else "--draft self"
        )
        raise ValueError(f"{option} is for CPUs, and the device is {place}. Add --device cpu.")
    return place


@contextlib.contextmanager
def plain_settings(pair: Pair) -> Iterator[None]:
    """Both models are in eval mode, with no generation settings but their special tokens."""
    own = unwrap(pair.model).generation_config
    tokens = {
        "eos_token_id": sorted(pair.end_tokens) or None,
        "pad_token_id": min(pair.end_tokens, default=0),
        "decoder_start_token_id": own.decoder_start_token_id,
    }
    with contextlib.ExitStack() as undo:
        for model in filter(None, (pair.model, pair.source.language_model)):
            for module in model.modules():
                undo.callback(setattr, module, "training", module.training)
            bare = unwrap(model.eval())
            undo.callback(setattr, bare, "generation_config", bare.generation_config)
            bare.generation_config = GenerationConfig(**tokens)
        yield
