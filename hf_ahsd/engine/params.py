"""What a request asks for: its prompts, how its tokens are chosen, and how they are guessed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from hf_ahsd.config import AHSDConfig
from hf_ahsd.engine.accept.gate import ConfidenceGate
from hf_ahsd.engine.sampling.processors import Processor
from hf_ahsd.engine.sequence.estimator import AcceptanceEstimator
from hf_ahsd.engine.sequence.ngrams import LONGEST_NGRAM, Archive


class RowInput(NamedTuple):
    """One text to go on from."""

    #: The prompt, without padding.
    tokens: list[int]
    #: For its own random stream, under sampling.
    seed: int = 0
    #: What an encoder has read, from which lookup may copy too.
    source: Sequence[int] = ()
    #: Any reason to end but the limit and the end tokens, such as a stop string.
    should_stop: Callable[[Sequence[int]], bool] | None = None
    #: The name of its LoRA adapter, in place of the target's active ones.
    adapter: str | None = None


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How a request's tokens are chosen, and what is reported about them."""

    #: With 0, the prompt is only read.
    max_new_tokens: int = 1
    #: How many each row is sure to write. It serves only to refuse early what cannot fit.
    min_new_tokens: int = 1
    end_tokens: frozenset[int] = frozenset()
    pad_token: int = 0
    do_sample: bool = False
    #: They run first. One that may keep state gets exactly the calls of plain decoding.
    processors: Sequence[Processor] = ()
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    #: Whether each new token, and each of the prompt's, gets the target's own log-probability.
    logprobs: bool = False
    prompt_logprobs: bool = False
    #: How many of the likeliest tokens are listed beside each of those.
    top_logprobs: int = 0
    #: Whether the whole logits and scores of each new token are kept.
    keeps_scores: bool = False

    @property
    def all_processors(self) -> list[Processor]:
        """The processors, and then the temperature and truncation in transformers' order."""
        processors = list(self.processors)
        if self.temperature != 1:
            processors.append(TemperatureLogitsWarper(self.temperature))
        if self.top_k:
            processors.append(TopKLogitsWarper(self.top_k))
        if self.top_p < 1:
            processors.append(TopPLogitsWarper(self.top_p))
        if self.min_p:
            processors.append(MinPLogitsWarper(self.min_p))
        return processors


@dataclass(frozen=True, kw_only=True)
class SpeculationParams:
    """How a request's guesses are made, and which of them are kept."""

    #: The budget, and the switches of the gate.
    config: AHSDConfig = field(default_factory=AHSDConfig)
    gate: ConfidenceGate | None = None
    #: What each row believes about its guesses before the first verdict.
    prior: AcceptanceEstimator = field(default_factory=AcceptanceEstimator)
    #: Whether the runners can verify several guesses at one position.
    takes_trees: bool = True
    #: Whether what drafts leaves room for guesses from the target's earlier scores.
    recycles: bool = True
    #: For the draft's probabilities. It changes none of its choices.
    draft_temperature: float = 1.0
    longest_ngram: int = LONGEST_NGRAM
    #: Earlier answers, from which lookup copies, and to which this request's are added.
    archive: Archive | None = None
    #: Only requests with the same salt share states or earlier answers.
    cache_salt: str | None = None
    #: The tokens that the caller expects in the answer.
    prediction: Sequence[int] = ()
