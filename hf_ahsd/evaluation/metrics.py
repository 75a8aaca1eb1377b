"""Task metrics as `evaluate` modules. The three here need no download."""

import ast
import json
import numbers
import re
import statistics
import warnings
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import datasets
import evaluate
from rouge_score.rouge_scorer import RougeScorer
from sacrebleu.metrics import CHRF

#: Scores of `evaluate`'s own metrics that count errors.
LOWER_IS_BETTER = ("wer", "cer", "ter", "character")

_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")
_CODE_FENCE = re.compile(r"```[^\n]*\n(.*?)(?:```|\Z)", re.DOTALL)


class _MeanOverExamples(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        text = datasets.Value("string")
        features = datasets.Features({"predictions": text, "references": datasets.Sequence(text)})
        return evaluate.MetricInfo(description=self.__doc__ or "", citation="", features=features)

    def _compute(self, predictions: list[str], references: list[list[str]]) -> dict[str, float]:
        scores = [self._score(*pair) for pair in zip(predictions, references, strict=True)]
        return {key: statistics.fmean(score[key] for score in scores) for key in scores[0]}

    def _score(self, prediction: str, references: list[str]) -> dict[str, float]:
        raise NotImplementedError


class AnswerAccuracy(_MeanOverExamples):
    """A numeric answer must be the output's last number. Any other must appear in the output."""

    def _score(self, prediction: str, references: list[str]) -> dict[str, float]:
        return {"accuracy": float(any(_is_answered(prediction, each) for each in references))}


class Rouge(_MeanOverExamples):
    """The ROUGE-L and ROUGE-2 F-measures, with stemming."""

    _scorer = RougeScorer(["rougeL", "rouge2"], use_stemmer=True)

    def _score(self, prediction: str, references: list[str]) -> dict[str, float]:
        scores = self._scorer.score_multi(references, prediction)
        return {key: float(score.fmeasure) for key, score in scores.items()}


class Chrf(_MeanOverExamples):
    """Sentence-level chrF, from 0 to 100."""

    def _score(self, prediction: str, references: list[str]) -> dict[str, float]:
        return {"chrf": CHRF().sentence_score(prediction, references).score}


_SHIPPED = {"accuracy": AnswerAccuracy, "rouge": Rouge, "chrf": Chrf}


class TaskScorer:
    """Scores one output at a time, since paired intervals need a score for each example."""

    def __init__(self, metrics: Sequence[str], formats: Sequence[str]) -> None:
        if unknown := set(formats) - set(_PARSERS):
            raise ValueError(
                f"Unknown format {unknown.pop()!r}. Choose from {', '.join(_PARSERS)}."
            )
        self._formats = formats
        self._metrics = {name: _load(name) for name in metrics}
        try:
            self("A trial text.", ["A trial text."])
        except Exception as error:  # metrics are other people's code
            raise ValueError(f"A metric of {list(metrics)} cannot score text: {error}") from error

    def __call__(self, text: str, references: list[str]) -> dict[str, float]:
        scores = {
            f"parses as {name}": float(_parses(text, _PARSERS[name])) for name in self._formats
        }
        for name, metric in self._metrics.items() if references else ():
            forms = metric.features if isinstance(metric.features, list) else [metric.features]
            takes_many = any(not isinstance(form["references"], datasets.Value) for form in forms)
            found = metric.compute(
                predictions=[text], references=[references if takes_many else references[0]]
            )
            for key, value in (found if isinstance(found, dict) else {metric.name: found}).items():
                value = value[0] if isinstance(value, list) and len(value) == 1 else value
                if isinstance(value, numbers.Real):
                    scores[key if name in _SHIPPED else f"{metric.name}.{key}"] = float(value)
                    if name not in _SHIPPED and key in ("score", metric.name):
                        break  # the rest are its ingredients, such as lengths
        return scores


def _load(name: str) -> evaluate.Metric:
    if name in _SHIPPED:
        return _SHIPPED[name](keep_in_memory=True)
    try:
        return evaluate.load(name, keep_in_memory=True)
    except Exception as error:
        raise ValueError(
            f"Unknown metric {name!r}: it is not one of {', '.join(_SHIPPED)}, and "
            f"evaluate.load failed ({error})"
        ) from error


def _is_answered(prediction: str, reference: str) -> bool:
    answer = reference.rpartition("####")[2].strip()
    if not _NUMBER.fullmatch(answer):
        return bool(re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", prediction, re.IGNORECASE))
    found = _NUMBER.findall(prediction)
    return bool(found) and _value(found[-1]) == _value(answer)


def _value(number: str) -> Decimal:
    return Decimal(re.sub("[$,]", "", number))


def _parses(text: str, parse: Callable[[str], Any]) -> bool:
    fenced = _CODE_FENCE.search(text)
    code = (fenced[1] if fenced else text).strip()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            parse(code)
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        return False
    return bool(code)


_PARSERS: dict[str, Callable[[str], Any]] = {"json": json.loads, "python": ast.parse}
