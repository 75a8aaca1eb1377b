"""Task metrics as `evaluate` modules. Those here need no download."""

import ast
import functools
import inspect
import json
import numbers
import re
import statistics
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import datasets
import evaluate
from rouge_score.rouge_scorer import RougeScorer
from sacrebleu.metrics import CHRF

from hf_ahsd.evaluation.answers import is_answered, is_exact_match, plain_form, stated_labels

#: Scores of `evaluate`'s own metrics that count errors.
LOWER_IS_BETTER = ("wer", "cer", "ter", "character")

_SENTENCE_END = re.compile(r"(?<=[.!?]) +(?=[A-Z\"])")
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
    """A numeric answer must be the output's last number. Any other must be stated in the output."""

    def _score(self, prediction: str, references: list[str]) -> dict[str, float]:
        return {"accuracy": float(any(is_answered(prediction, each) for each in references))}


class ExactMatch(_MeanOverExamples):
    """The output is the reference, but for letter case, spaces, quotes and a full stop."""

    def _score(self, prediction: str, references: list[str]) -> dict[str, float]:
        return {"exact_match": float(any(is_exact_match(prediction, each) for each in references))}


class LabelAccuracy(_MeanOverExamples):
    """Of all the data's labels, the output states a right one and no other."""

    labels: Collection[str] = ()

    def _score(self, prediction: str, references: list[str]) -> dict[str, float]:
        stated = stated_labels(prediction, {*self.labels, *references})
        return {"label": float(bool(stated) and stated <= set(map(plain_form, references)))}


class Rouge(_MeanOverExamples):
    """The ROUGE-L, ROUGE-Lsum and ROUGE-2 F-measures, with stemming."""

    _scorer = RougeScorer(["rougeL", "rougeLsum", "rouge2"], use_stemmer=True)

    def _score(self, prediction: str, references: list[str]) -> dict[str, float]:
        # ROUGE-Lsum takes each line for a sentence.
        prediction, *references = (
            _SENTENCE_END.sub("\n", text) for text in (prediction, *references)
        )
        scores = self._scorer.score_multi(references, prediction)
        return {key: float(score.fmeasure) for key, score in scores.items()}


class Chrf(_MeanOverExamples):
    """Sentence-level chrF, from 0 to 100."""

    def _score(self, prediction: str, references: list[str]) -> dict[str, float]:
        return {"chrf": CHRF().sentence_score(prediction, references).score}


_SHIPPED = {
    "accuracy": AnswerAccuracy,
    "exact_match": ExactMatch,
    "label": LabelAccuracy,
    "rouge": Rouge,
    "chrf": Chrf,
}


class TaskScorer:
    """Scores one output at a time, since paired intervals need a score for each example."""

    def __init__(
        self,
        metrics: Sequence[Any],
        formats: Sequence[str],
        references: Collection[str] | None = None,
    ) -> None:
        """A metric is a name, an `evaluate` module or a function. `references` are the data's."""
        if unknown := set(formats) - set(_PARSERS):
            raise ValueError(
                f"Unknown format {unknown.pop()!r}. Choose from {', '.join(_PARSERS)}."
            )
        self._formats = formats
        self._metrics = [_as_metric(each, references or ()) for each in metrics]
        if len({each.name for each in self._metrics}) < len(self._metrics):
            raise ValueError(
                "Two metrics have the same name. Give each function a name of its own."
            )
        trial = min(references or ["A trial text."])
        for metric in self._metrics:
            if metric.needs_references and references is not None and not references:
                raise ValueError(
                    f"The metric {metric.name!r} needs references. Give --reference-column."
                )
            try:
                if not metric.score(trial, [trial]):
                    raise ValueError("it returns no number")
            except Exception as error:  # metrics are other people's code
                raise ValueError(
                    f"The metric {metric.name!r} cannot score text: {error}"
                ) from error

    def __call__(self, text: str, references: list[str]) -> dict[str, float]:
        scores = {
            f"parses as {name}": float(_parses(text, _PARSERS[name])) for name in self._formats
        }
        for metric in self._metrics:
            if references or not metric.needs_references:
                scores |= metric.score(text, references)
        return scores


class _Metric(NamedTuple):
    name: str
    score: Callable[[str, list[str]], dict[str, float]]
    needs_references: bool = True


def _as_metric(given: Any, references: Collection[str]) -> _Metric:
    module = _load(given) if isinstance(given, str) else given
    if isinstance(module, LabelAccuracy):
        module.labels = references
    if hasattr(module, "compute"):
        name = given if isinstance(given, str) else module.name
        return _Metric(name, functools.partial(_compute, module))
    if not callable(given):
        raise ValueError(f"A metric is a name, an `evaluate` module or a function, not {given!r}.")
    name = getattr(given, "__name__", type(given).__name__)
    parameters = inspect.signature(given).parameters.values()
    _, *second = [each.name for each in parameters if each.default is each.empty] or [""]

    def score(text: str, expected: list[str]) -> dict[str, float]:
        found = given(
            text, *(expected if each == "references" else expected[0] for each in second[:1])
        )
        if isinstance(found, dict):
            return {f"{name}.{key}": float(value) for key, value in found.items()}
        return {name: float(found)}

    return _Metric(name, score, bool(second))


def _compute(metric: Any, text: str, references: list[str]) -> dict[str, float]:
    forms = metric.features if isinstance(metric.features, list) else [metric.features]
    takes_many = any(not isinstance(form["references"], datasets.Value) for form in forms)
    found = metric.compute(
        predictions=[text], references=[references if takes_many else references[0]]
    )
    scores, is_ours = {}, isinstance(metric, _MeanOverExamples)
    for key, value in (found if isinstance(found, dict) else {metric.name: found}).items():
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if isinstance(value, numbers.Real):
            scores[key if is_ours else f"{metric.name}.{key}"] = float(value)
            if not is_ours and key in ("score", metric.name):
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
