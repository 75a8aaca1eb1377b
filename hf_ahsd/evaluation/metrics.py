"""Task metrics as `evaluate` modules. Those here need no download."""

import ast
import functools
import inspect
import json
import math
import numbers
import re
import statistics
import unicodedata
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import datasets
import evaluate
import regex
from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenizers import DefaultTokenizer
from sacrebleu.metrics import CHRF

from hf_ahsd.evaluation.answers import UNSPACED, is_answered, plain_form, stated_labels

_WORD = regex.compile(rf"{UNSPACED}|(?:(?!{UNSPACED})[\p{{L}}\p{{M}}\p{{N}}])+")
_SENTENCE_END = regex.compile(r"(?<=[.!?]) +(?=[\p{Lu}\"])|(?<=\u3002)")
_ERROR_RATES = ("wer", "cer", "ter", "character")  # among `evaluate`'s own metrics
_CODE_FENCE = re.compile(r"```[^\n]*\n(.*?)(?:```|\Z)", re.DOTALL)


class _MeanOverExamples(evaluate.Metric):
    def __init__(self, score: Callable[[str, list[str]], dict[str, float]]) -> None:
        self._score = score
        super().__init__(keep_in_memory=True)

    def _info(self) -> evaluate.MetricInfo:
        text = datasets.Value("string")
        features = datasets.Features({"predictions": text, "references": datasets.Sequence(text)})
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions: list[str], references: list[list[str]]) -> dict[str, float]:
        scores = [self._score(*pair) for pair in zip(predictions, references, strict=True)]
        return {key: statistics.fmean(score[key] for score in scores) for key in scores[0]}


class _AnyScriptTokenizer(DefaultTokenizer):
    """ROUGE's own drops every letter outside ASCII. On ASCII, this one gives the same words."""

    def tokenize(self, text: str) -> list[str]:
        stem = super().tokenize
        words = _WORD.findall(unicodedata.normalize("NFC", text).casefold())
        return [each for word in words for each in (stem(word) if word.isascii() else [word])]


_ROUGE = RougeScorer(["rougeL", "rougeLsum", "rouge2"], tokenizer=_AnyScriptTokenizer(True))


def _rouge(prediction: str, references: list[str]) -> dict[str, float]:
    # ROUGE-Lsum takes each line for a sentence.
    prediction, *references = (_SENTENCE_END.sub("\n", text) for text in (prediction, *references))
    return {key: each.fmeasure for key, each in _ROUGE.score_multi(references, prediction).items()}


def shipped_metrics(labels: Collection[str] = ()) -> dict[str, Callable[..., dict[str, float]]]:
    """Each scores a text against its references. `labels` are all those that the data has."""

    def label(text: str, references: list[str]) -> dict[str, float]:
        stated = stated_labels(text, {*labels, *references})
        return {"label": bool(stated) and stated <= set(map(plain_form, references))}

    return {
        "accuracy": lambda text, refs: {"accuracy": any(is_answered(text, each) for each in refs)},
        "exact_match": lambda text, refs: {
            "exact_match": plain_form(text) in map(plain_form, refs)
        },
        "label": label,
        "rouge": _rouge,
        "chrf": lambda text, refs: {"chrf": CHRF().sentence_score(text, refs).score},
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
            raise ValueError(f"Unknown format {unknown.pop()!r}. Use {' or '.join(_PARSERS)}.")
        self._formats = formats
        singles = [m for each in metrics for m in getattr(each, "evaluation_modules", [each])]
        self._metrics = [_as_metric(each, references or ()) for each in singles]
        #: The names of such scores, among those that have been given so far.
        self.lower_is_better: set[str] = set()
        if len({each.name for each in self._metrics}) < len(self._metrics):
            raise ValueError("Two metrics have the same name. Give each function its own.")
        trial = min(references or ["A trial text."])
        for metric in self._metrics:
            if metric.needs_references and references is not None and not references:
                raise ValueError(f"{metric.name!r} needs references. Give --reference-column.")
            try:
                if not metric.score(trial, [trial]):
                    raise ValueError("it returns no number")
            except Exception as error:  # metrics are other people's code
                raise ValueError(f"Metric {metric.name!r} cannot score text: {error}") from error

    def __call__(self, text: str, references: list[str]) -> dict[str, float]:
        """A score that is no finite number is left out."""
        scores = {f"parses as {k}": float(_parses(text, _PARSERS[k])) for k in self._formats}
        for metric in self._metrics:
            if references or not metric.needs_references:
                scores |= (own := metric.score(text, references))
                self.lower_is_better.update(filter(metric.is_lower_better, own))
        return {key: score for key, score in scores.items() if math.isfinite(score)}


class _Metric(NamedTuple):
    name: str
    score: Callable[[str, list[str]], dict[str, float]]
    needs_references: bool
    #: Of all its scores, or the names of those of which it holds.
    lower_is_better: bool | Collection[str]

    def is_lower_better(self, key: str) -> bool:
        if isinstance(self.lower_is_better, bool):
            return self.lower_is_better
        return key.rpartition(".")[2] in self.lower_is_better


def _as_metric(given: Any, references: Collection[str]) -> _Metric:
    module = _load(given, references) if isinstance(given, str) else given
    if hasattr(module, "compute"):
        name = given if isinstance(given, str) else module.name
        lower = getattr(module, "lower_is_better", module.name in _ERROR_RATES)
        needs_references = all("references" in form for form in _input_forms(module))
        return _Metric(name, functools.partial(_compute, module), needs_references, lower)
    if not callable(given):
        raise ValueError(f"A metric is a name, an `evaluate` module or a function, not {given!r}.")
    name = getattr(given, "__name__", type(given).__name__)
    parameters = inspect.signature(given).parameters.values()
    _, *second = [each.name for each in parameters if each.default is each.empty] or [""]

    def score(text: str, expected: list[str]) -> dict[str, float]:
        found = given(text, *(expected if n == "references" else expected[0] for n in second[:1]))
        if isinstance(found, dict):
            return {f"{name}.{key}": float(value) for key, value in found.items()}
        return {name: math.nan if found is None else float(found)}

    return _Metric(name, score, bool(second), getattr(given, "lower_is_better", False))


def _input_forms(metric: Any) -> list[Any]:
    return metric.features if isinstance(metric.features, list) else [metric.features]


def _compute(metric: Any, text: str, references: list[str]) -> dict[str, float]:
    forms = _input_forms(metric)
    if all("references" in form for form in forms):
        takes_many = any(not isinstance(form["references"], datasets.Value) for form in forms)
        inputs = {
            "predictions": [text],
            "references": [references if takes_many else references[0]],
        }
    else:  # a measurement calls the text `data`
        inputs = {next(iter(min(forms, key=len))): [text]}
    found = metric.compute(**inputs)
    scores, is_ours = {}, isinstance(metric, _MeanOverExamples)
    for key, value in (found if isinstance(found, dict) else {metric.name: found}).items():
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if isinstance(value, numbers.Real):
            scores[key if is_ours else f"{metric.name}.{key}"] = float(value)
            if not is_ours and key in ("score", metric.name):
                break  # the rest are its ingredients, such as lengths
    return scores


def _load(name: str, references: Collection[str]) -> evaluate.Metric:
    if name in (shipped := shipped_metrics(references)):
        return _MeanOverExamples(shipped[name])
    try:
        return evaluate.load(name, keep_in_memory=True)
    except Exception as error:
        raise ValueError(
            f"Unknown metric {name!r}: it is not one of {', '.join(shipped)}, and "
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
