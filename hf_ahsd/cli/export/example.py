"""The model card's example: code that loads and runs what an evaluation measured."""

import re
from dataclasses import dataclass, field
from pathlib import PurePath

from hf_ahsd.config import MTP_DRAFT, NO_DRAFT, PRECISIONS, SELF_DRAFT, Divergence
from hf_ahsd.support.aliases import Json, Keywords

_CAUSAL, _HEADS = "AutoModelForCausalLM", {"BlockDraft", "Eagle3Draft", "MtpDraft"}
_CLASSES = (_CAUSAL, *_HEADS, "AutoModelForSeq2SeqLM", "AutoModelForImageTextToText")
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


@dataclass(frozen=True)
class Recipe:
    model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    draft: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer: str = ""
    adapter: str = ""
    revision: str | None = None
    dtype: str | None = None
    precision: str | None = None
    target_class: str = _CAUSAL
    draft_class: str = _CAUSAL
    draft_has_own_tokenizer: bool = False
    adapter_vocabulary: int | None = None
    #: Further arguments of `generate`.
    decoding: Json = field(default_factory=dict)

    @classmethod
    def from_results(cls, results: Json, budget: Divergence) -> "Recipe":
        settings, models = results["settings"], results.get("models") or {}
        classes = {key: models.get(key) or _CAUSAL for key in ("target_class", "draft_class")}
        if unknown := set(classes.values()) - set(_CLASSES):  # they go into code as they are
            raise ValueError(f"no model class {unknown.pop()!r}")
        if chosen := models.get("chosen_draft"):
            settings = settings | {"draft": None if chosen == NO_DRAFT else chosen}
        names = ("model", "draft", "tokenizer", "adapter")
        model, draft, tokenizer, adapter = (public_name(settings.get(key)) for key in names)
        vocabulary, dtype = models.get("adapter_vocabulary"), results["hardware"]["dtype"]
        return cls(
            model,
            draft,
            tokenizer=adapter if vocabulary else tokenizer,
            adapter=adapter or "the-adapter" * bool(models.get("has_adapter")),
            revision=settings.get("revision"),
            dtype=None if dtype in PRECISIONS else dtype,
            precision=dtype if dtype in PRECISIONS else None,
            draft_has_own_tokenizer=bool(models.get("draft_has_own_tokenizer")),
            adapter_vocabulary=vocabulary,
            decoding=_decoding(settings, budget),
            **classes,
        )

    @property
    def needs_package(self) -> bool:
        return bool(self.precision) or self.draft == SELF_DRAFT or self.draft_class in _HEADS


def example_code(recipe: Recipe, repo_id: str) -> str:
    classes = {"AutoTokenizer", recipe.target_class, recipe.draft_class} - _HEADS
    imports = ["import hf_ahsd"] * recipe.needs_package
    imports += ["from peft import PeftModel"] * bool(recipe.adapter)
    imports += [f"from transformers import {', '.join(sorted(classes))}"]
    arguments = [
        '**tokenizer("The tides are caused by", return_tensors="pt")',
        *_keywords(custom_generate=repo_id, trust_remote_code=True),
        *_draft_arguments(recipe),
        *_keywords(**recipe.decoding, max_new_tokens=64),
    ]
    call = ["output = model.generate(", *(f"    {each}," for each in arguments), ")"]
    loading = [*_loading_target(recipe), *_loading_draft(recipe)]
    return "\n".join([*imports, "", *loading, "", *call, "print(tokenizer.decode(output[0]))"])


def _loading_target(recipe: Recipe) -> list[str]:
    revision = _keywords(revision=recipe.revision)
    source = [repr(recipe.tokenizer)] if recipe.tokenizer else [repr(recipe.model), *revision]
    options = [repr(recipe.model), *revision, *_keywords(dtype=recipe.dtype)]
    if recipe.precision:
        options.append(f"quantization_config=hf_ahsd.{recipe.precision.capitalize()}Config()")
    lines = [
        f"tokenizer = AutoTokenizer.from_pretrained({', '.join(source)})",
        f"model = {recipe.target_class}.from_pretrained({', '.join(options)})",
    ]
    if recipe.adapter_vocabulary:
        lines.append(f"model.resize_token_embeddings({recipe.adapter_vocabulary!r})")
    if recipe.adapter:
        lines.append(f"model = PeftModel.from_pretrained(model, {recipe.adapter!r})")
    return lines


def _loading_draft(recipe: Recipe) -> list[str]:
    if recipe.draft in ("", SELF_DRAFT):
        return []
    loader = f"hf_ahsd.{recipe.draft_class}" if recipe.draft_class in _HEADS else recipe.draft_class
    options = [
        repr(recipe.model if recipe.draft == MTP_DRAFT else recipe.draft),
        *_keywords(dtype=recipe.dtype),
    ]
    return [f"draft = {loader}.from_pretrained({', '.join(options)})"]


def _draft_arguments(recipe: Recipe) -> list[str]:
    if recipe.draft in ("", SELF_DRAFT):
        return _keywords(assistant_model=recipe.draft or None)
    theirs = f"assistant_tokenizer=AutoTokenizer.from_pretrained({recipe.draft!r})"
    both = ["tokenizer=tokenizer", theirs] if recipe.draft_has_own_tokenizer else []
    return ["assistant_model=draft", *both]


def _decoding(settings: Json, budget: Divergence) -> Keywords:
    arguments = {}
    if budget:
        arguments = {"max_divergence": budget, "max_regret": settings.get("max_regret")}
    if settings.get("temperature"):
        arguments |= {"do_sample": True, "top_k": settings.get("top_k") or 0}
        arguments |= {name: settings.get(name) for name in ("temperature", "top_p", "min_p")}
    if config := settings.get("ahsd_config"):
        arguments["ahsd_config"] = config | {"max_divergence": budget}
    return arguments | {"repetition_penalty": settings.get("repetition_penalty")}


def _keywords(**values: object) -> list[str]:
    return [f"{name}={value!r}" for name, value in values.items() if value is not None]


def public_name(model: str | None) -> str:
    """A Hub id as it is, and a local model without the folders above it."""
    return model if model and _HUB_ID.fullmatch(model) else PurePath(model or "").name
