"""How a request's tokens are chosen. Its defaults are the command's, and then the model's."""

from typing import Any

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    SequenceBiasLogitsProcessor,
)

from hf_ahsd.engine.params import SamplingParams
from hf_ahsd.io.loading.setup import Setup
from hf_ahsd.server.protocol import ApiError, Body

_COLDEST = 1e-4  # below this, logits overflow when they are divided, so decoding is greedy
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


class Sampling:
    def __init__(
        self,
        setup: Setup,
        temperature: float | None,
        generation_config: GenerationConfig,
        vocabulary: int,
    ) -> None:
        self._vocabulary = vocabulary
        options = {name: getattr(setup, name) for name in _NEUTRAL} | {"temperature": temperature}
        given = {name: value for name, value in options.items() if value is not None}
        #: Those of the model's settings that apply to a request that names none.
        self.from_model = {
            name: value
            for name, neutral in _NEUTRAL.items()
            if (value := getattr(generation_config, name)) not in (None, neutral)
            and name not in given
        }
        self._defaults = _NEUTRAL | self.from_model | given

    def params(self, body: Body) -> SamplingParams:
        """The temperature and truncation. The penalty is left to `processors`."""
        temperature, top_p, top_k, min_p, _ = (self._setting(body, name) for name in _NEUTRAL)
        if temperature < _COLDEST or top_p == 0:
            return SamplingParams()
        return SamplingParams(
            do_sample=True,
            temperature=float(temperature),
            top_p=float(top_p),
            top_k=max(top_k, 0),
            min_p=min_p,
        )

    def processors(self, body: Body, answer_start: int) -> list[LogitsProcessor]:
        processors: list[LogitsProcessor] = []
        if body.logit_bias:
            processors.append(SequenceBiasLogitsProcessor(self._biases(body)))
        if (penalty := self._setting(body, "repetition_penalty")) != 1:
            processors.append(RepetitionPenaltyLogitsProcessor(float(penalty)))
        if body.frequency_penalty or body.presence_penalty:
            processors.append(
                Penalties(answer_start, body.frequency_penalty, body.presence_penalty)
            )
        return processors

    def _setting(self, body: Body, name: str) -> Any:
        return self._defaults[name] if (own := getattr(body, name)) is None else own

    def _biases(self, body: Body) -> Any:
        for token, bias in body.logit_bias.items():
            if not (token.isdecimal() and len(token) < 10 and int(token) < self._vocabulary):
                raise ApiError(
                    400, f"logit_bias has {token[:20]!r}, which is no token id.", "logit_bias"
                )
            if type(bias) not in (int, float) or not -100 <= bias <= 100:
                raise ApiError(400, "A logit_bias is a number from -100 to 100.", "logit_bias")
        return {(int(token),): float(bias) for token, bias in body.logit_bias.items()}


class Penalties:
    """OpenAI's frequency and presence penalties, which count only the answer's tokens."""

    stateless = True

    def __init__(self, start: int, frequency: float, presence: float) -> None:
        self._start, self._frequency, self._presence = start, frequency, presence

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        written = input_ids[:, self._start :]
        counts = torch.zeros_like(scores).scatter_add_(
            1, written, torch.ones_like(written).to(scores)
        )
        return scores - self._frequency * counts - self._presence * counts.sign()
