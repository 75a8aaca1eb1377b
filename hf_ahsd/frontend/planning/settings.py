"""Collects AHSD's settings from the places where `generate` lets users put them."""

import dataclasses
import difflib
import functools
import operator
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers import CompileConfig, PreTrainedModel, PreTrainedTokenizerBase

from hf_ahsd.config import (
    AUTO_DRAFT,
    DEFAULT_MAX_BLOCK,
    DEFAULT_MAX_CHAIN,
    IMPLIED_BUDGET,
    SELF_DRAFT,
    AHSDConfig,
    check_count,
)
from hf_ahsd.drafts.auto.chooser import Choice, DraftPreferences, choose_draft
from hf_ahsd.drafts.heads.mtp import own_head
from hf_ahsd.drafts.sources.base import DraftSource
from hf_ahsd.drafts.sources.resolve import resolve_source
from hf_ahsd.engine.accept.gate import ConfidenceGate, is_gate
from hf_ahsd.engine.sequence.ngrams import LONGEST_NGRAM, Archive
from hf_ahsd.executor.kv.prefixes import PrefixCache
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.executor.profile import Profile
from hf_ahsd.frontend.shared import Shared
from hf_ahsd.kernels.timings.curves import Costs
from hf_ahsd.support.aliases import Arguments, Keywords
from hf_ahsd.support.compat import CANDIDATE_FACTORY
from hf_ahsd.support.model_kinds import unwrap
from hf_ahsd.support.tokens import same_vocabulary

#: The arguments that stock `generate` does not have.
OWN_ARGUMENTS = (
    "max_divergence",
    "max_regret",
    "ahsd_config",
    "profile",
    "candidate_generator",
    "gate",
    "json_schema",
    "prediction",
    "seed",
    "cache_salt",
    "local_files_only",
    "compile",
)
#: All that we read from the model's own generation config, which is a stranger's file. They can
#: change a call's speed, and nothing else.
_BLOCK_SETTINGS = ("num_assistant_tokens", "prompt_lookup_num_tokens", "max_matching_ngram_size")
#: With this one, transformers' own assisted generation is lossy.
ENSEMBLE_WEIGHT = "assistant_ensemble_weight"
_ONLY_FROM_THE_CALLER = (*OWN_ARGUMENTS, "assistant_model", ENSEMBLE_WEIGHT)
_FINER_SETTINGS = [each.name for each in dataclasses.fields(AHSDConfig)]
_SPANNING_CALLS = (
    *("continuous_batching", "max_kv_memory"),
    *("prefix_cache", "prefix_cache_dir", "max_prefix_disk"),
)
_REPLACED_BY_THE_COST_MODEL = ("assistant_confidence_threshold", "num_assistant_tokens_schedule")


@dataclass(frozen=True)
class Settings:
    config: AHSDConfig
    source: DraftSource = field(default_factory=DraftSource)
    profile: Profile | None = None
    #: The most guesses in a block, if the user or the draft has set that.
    block_cap: int | None = None
    longest_ngram: int = LONGEST_NGRAM
    #: The user's own, which may have come among the logits processors.
    gate: ConfidenceGate | None = None
    #: What `auto` or a profile chose as the draft, and why.
    draft_choice: str | None = None
    #: What passes cost, if that is not to be estimated from this machine's timings.
    costs: Costs | None = None
    #: What `enable` keeps from call to call.
    shared: Shared | None = None
    #: Its states and earlier answers, or else those of a bulk run.
    prefix_cache: PrefixCache | None = None
    archive: Archive | None = None
    #: Only calls with the same salt share states or earlier answers.
    cache_salt: str | None = None
    json_schema: Any = None
    tokenizer: PreTrainedTokenizerBase | None = None
    #: The tokens that the caller expects in the answer.
    prediction: Sequence[int] = ()
    keeps_logprobs: bool = False
    #: Whether to compile the passes, or how. With None, that goes by what `generate` would do.
    compile: bool | CompileConfig | None = None

    @property
    def max_block(self) -> int:
        if self.block_cap is not None:
            return self.block_cap
        is_planned = self.config.adaptive_blocks and self.source.branches
        return DEFAULT_MAX_BLOCK if is_planned else DEFAULT_MAX_CHAIN

    @property
    def max_kv_memory(self) -> int | None:
        return None if self.shared is None else self.shared.max_kv_memory

    @property
    def batches_calls(self) -> bool:
        return self.shared is not None and self.shared.slots is not None


def read_settings(
    model: PreTrainedModel, arguments: Arguments, defaults: Arguments | None = None
) -> Settings:
    """Arguments win over their `generation_config`, then `defaults`, then the model's own."""
    given = _callers_generation_config(model, arguments)
    models_own = {name: getattr(model.generation_config, name, None) for name in _BLOCK_SETTINGS}
    layers = [arguments, given, defaults or {}, models_own]
    _warn_of_models_settings(model)
    _refuse_misspellings([*arguments, *given])
    for name in _REPLACED_BY_THE_COST_MODEL:
        if arguments.get(name) is not None:
            message = f"AHSD does not use `{name}`: it sizes blocks by confidence and cost."
            warnings.warn(message, stacklevel=2)

    first = functools.partial(_first, layers)
    profile = _as_profile(first("profile"))
    source, draft_choice, own_cap = _find_source(model, layers, profile)
    limits = {name: _first_limit(layers, name) for name in ("max_divergence", "max_regret")}
    config = dataclasses.replace(as_config(first("ahsd_config")), **limits)

    counts = {name: first(name) for name in _BLOCK_SETTINGS}
    for name, count in counts.items():
        if count is not None:
            check_count(name, count, least=0 if name == "num_assistant_tokens" else 1)
    ngram = counts.pop("max_matching_ngram_size") or LONGEST_NGRAM
    caps = [count for count in counts.values() if count is not None]
    gate = _find_gate(arguments, first("gate"))
    if gate is not None:
        _warn_of_idle_settings(config, has_drafts=source.noun is not None)
        if config.max_divergence is None:  # to pass a gate is to ask for loss
            config = dataclasses.replace(config, max_divergence=IMPLIED_BUDGET)
    if (
        config.max_divergence is None
        and not config.budget
        and config.allowance > AHSDConfig.allowance
    ):
        message = "AHSD does not use `allowance` in exact mode. Pass `max_divergence` too."
        warnings.warn(message, stacklevel=2)
    if not isinstance(cache_salt := first("cache_salt"), str | None):
        raise ValueError(f"cache_salt must be text, not {cache_salt!r}.")
    if arguments.get("seed") is not None:
        check_count("seed", arguments["seed"], least=-(2**63))
    source.check(model, config)
    prediction = _as_prediction(model, arguments.get("prediction"), first("tokenizer"))
    if prediction and not source.branches:
        raise ValueError("`prediction` cannot go with a candidate generator, which drafts alone.")
    if (shared := (defaults or {}).get("shared")) is not None:
        shared = shared.for_this_process()
    return Settings(
        config,
        source,
        profile,
        min(caps, default=own_cap or None),
        ngram,
        gate,
        draft_choice=draft_choice,
        costs=profile.costs if profile else None,
        json_schema=arguments["json_schema"]
        if "json_schema" in arguments
        else first("json_schema"),
        tokenizer=first("tokenizer"),
        prediction=prediction,
        cache_salt=cache_salt,
        compile=_as_compile(first("compile"), config),
        shared=shared,
        prefix_cache=shared and shared.prefix_cache,
        archive=shared and shared.archive,
    )


def _as_compile(value: object, config: AHSDConfig) -> bool | CompileConfig | None:
    if not isinstance(value, bool | CompileConfig | None):
        raise ValueError(f"compile must be True, False or a CompileConfig, not {value!r}.")
    if config.cuda_graphs and value is False:
        raise ValueError("cuda_graphs=True needs compiled passes, and compile=False forbids them.")
    return True if config.cuda_graphs and value is None else value


def _first(layers: Sequence[Mapping[str, Any]], name: str) -> Any:
    return next((layer[name] for layer in layers if layer.get(name) is not None), None)


def _find_source(
    model: PreTrainedModel, layers: Sequence[Mapping[str, Any]], profile: Profile | None
) -> tuple[DraftSource, str | None, int]:
    """What drafts, why it was chosen if the user left that to us, and its own cap on a block."""
    arguments, (draft, generator) = layers[0], _named_draft(layers)
    uses_mtp = bool(generation_setting(model, arguments, "use_mtp"))
    if uses_mtp and (head := own_head(unwrap(model))) is not None:
        return resolve_source(head), None, 0
    # A tokenizer that `enable` was given belongs to the draft that it was given.
    own_layers = [each for each in layers if each.get("assistant_model") in (None, draft)]
    theirs = _first(own_layers, "assistant_tokenizer")
    is_unnamed = draft is generator is None and "assistant_model" not in arguments
    choice = None
    if draft == AUTO_DRAFT or (is_unnamed and profile and profile.winner):
        if theirs is not None:
            raise ValueError("`assistant_tokenizer` needs its own `assistant_model`, a loaded one.")
        first = functools.partial(_first, layers)
        choice = None if uses_mtp else _choose(model, first, profile, draft == AUTO_DRAFT)
        draft = choice and choice.draft.model
    own_cap = _drafts_own_cap(draft)
    if getattr(generator, "is_engines_own", False):
        own_cap = _drafts_own_cap(generator) or _drafts_own_cap(generator.assistant_model)
        draft, generator = generator.assistant_model, None
    elif CANDIDATE_FACTORY in vars(model) and generator is None:
        message = f"AHSD does not call `{CANDIDATE_FACTORY}`. Pass `candidate_generator=`."
        warnings.warn(message, stacklevel=2)
    tokenizers = choice.tokenizers if choice else _if_different(_first(layers, "tokenizer"), theirs)
    is_dflash = generation_setting(model, arguments, "speculation_type") == "dflash"
    source = resolve_source(
        draft, tokenizers, generator, uses_mtp or (is_dflash and draft is not None)
    )
    return source, choice.explanation if choice else None, own_cap


def check_draft(draft: Any) -> None:
    if draft is not None and not (isinstance(draft, nn.Module) and hasattr(draft, "config")):
        raise ValueError(
            f"assistant_model must be a loaded model, not {draft!r}. "
            'Load it with AutoModelForCausalLM.from_pretrained, or pass "auto".'
        )


def check_generator(generator: Any) -> None:
    methods = ("get_candidates", "update_candidate_strategy")
    is_generator = all(hasattr(generator, name) for name in methods)
    if generator is not None and (isinstance(generator, type) or not is_generator):
        raise ValueError(f"candidate_generator must be a CandidateGenerator: {generator!r}.")


def check_gate(gate: object) -> None:
    if gate is not None and not is_gate(gate):
        raise ValueError(f"gate must be a ConfidenceGate that keeps its `__call__`, not {gate!r}.")


def generation_setting(model: PreTrainedModel, arguments: Arguments, name: str) -> Any:
    """The value that stock `generate` would use, short of its global defaults."""
    if name in arguments:
        return arguments[name]
    configs = (arguments.get("generation_config"), getattr(model, "generation_config", None))
    values = (getattr(config, name, None) for config in configs)
    return next((value for value in values if value is not None), None)


def is_asked_for(model: PreTrainedModel, arguments: Arguments, name: str) -> bool:
    """Whether the caller has set it, and not a file that came with the model."""
    given = {**_callers_generation_config(model, arguments), **arguments}
    return given.get(name) is not None


def _callers_generation_config(model: PreTrainedModel, arguments: Arguments) -> Keywords:
    """The call's config, less what pipelines and trainers have copied from the model's own."""
    if not (config := arguments.get("generation_config")):
        return {}
    own = vars(model.generation_config)
    inherited = {
        name
        for name in (*_ONLY_FROM_THE_CALLER, *_FINER_SETTINGS, "tokenizer", "assistant_tokenizer")
        if name in own and own[name] == getattr(config, name, None)
    }
    return {name: value for name, value in vars(config).items() if name not in inherited}


def _warn_of_models_settings(model: PreTrainedModel) -> None:
    for name in _ONLY_FROM_THE_CALLER:
        if getattr(model.generation_config, name, None) is not None:
            warnings.warn(
                f"AHSD does not take `{name}` from the model's own generation config. If you want "
                "it, pass it to the call or to hf_ahsd.enable.",
                stacklevel=2,
            )


def _choose(
    model: PreTrainedModel, first: Callable[[str], Any], profile: Profile | None, is_auto: bool
) -> Choice:
    """`first` gives a setting. Only `auto` allows a download."""
    if not isinstance(local := first("local_files_only"), bool | None):
        raise ValueError(f"local_files_only must be True or False, not {local!r}.")
    precision = as_config(first("ahsd_config")).draft_precision
    batches_calls = (shared := first("shared")) is not None and shared.slots is not None
    preferences = DraftPreferences(
        is_auto and not local, profile.winner if profile else None, precision, batches_calls
    )
    tokenizer = first("tokenizer")
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
    return choose_draft(model, tokenizer, preferences)


def _as_prediction(model: PreTrainedModel, given: Any, tokenizer: Any) -> list[int]:
    if given is None:
        return []
    if isinstance(given, str):
        if tokenizer is None:
            raise ValueError("A `prediction` that is text needs `tokenizer=`.")
        return list(tokenizer(text=given, add_special_tokens=False)["input_ids"])
    try:
        is_one_row = getattr(given, "ndim", 1) == 2 and len(given) == 1
        tokens = [operator.index(token) for token in (given[0] if is_one_row else given)]
    except TypeError as error:
        raise ValueError("`prediction` must be one text, or its token ids.") from error
    if tokens and not 0 <= min(tokens) <= max(tokens) < model_info(unwrap(model)).vocabulary:
        raise ValueError("`prediction` has an id outside the vocabulary.")
    return tokens


def _if_different(ours: object, theirs: object) -> tuple[Any, Any] | None:
    is_same = theirs is None or (ours is not None and same_vocabulary(ours, theirs))
    return None if is_same else (ours, theirs)


def _named_draft(layers: Sequence[Mapping[str, Any]]) -> tuple[Any, Any]:
    """The draft model and the candidate generator of the first layer that has either."""
    names = ("assistant_model", "candidate_generator")
    # In the call itself, an explicit None switches off what `enable` gave.
    switched_off = {name for name in names if layers[0].get(name, True) is None}
    for layer in layers:
        draft, generator = (None if name in switched_off else layer.get(name) for name in names)
        if not (isinstance(draft, str) and draft in (AUTO_DRAFT, SELF_DRAFT)):
            check_draft(draft)
        if generator is None and draft is None:
            continue
        check_generator(generator)
        if None not in (draft, generator) and draft is not getattr(generator, names[0], None):
            raise ValueError("Pass either `assistant_model` or `candidate_generator`, not both.")
        return (draft, None) if generator is None else (None, generator)
    return None, None


def _find_gate(arguments: Arguments, default: Any) -> ConfidenceGate | None:
    """A call's own wins over the `default`, and its `gate=None` switches that off."""
    gates = list(filter(is_gate, arguments.get("logits_processor") or ()))
    if (named := arguments.get("gate", None if gates else default)) is not None:
        check_gate(named)
        gates.append(named)
    if len(gates) > 1:
        raise ValueError(f"The call has {len(gates)} ConfidenceGates, and AHSD takes one.")
    return gates[0] if gates else None


def _warn_of_idle_settings(config: AHSDConfig, has_drafts: bool) -> None:
    if not has_drafts:
        message = "The ConfidenceGate has no draft to judge. Pass `assistant_model`."
    elif not config.bypass:
        message = "The ConfidenceGate stays shut, because ahsd_config has `bypass=False`."
    elif config.fixed_threshold is not None:
        message = "AHSD does not use `fixed_threshold`, because a ConfidenceGate was passed."
    else:
        return
    warnings.warn(message, stacklevel=2)


def _drafts_own_cap(draft: PreTrainedModel) -> int:
    return int(generation_setting(draft, {}, "num_assistant_tokens") or 0)


def _first_limit(layers: Sequence[Mapping[str, Any]], name: str) -> Any:
    for layer in layers:
        config, profile = as_config(layer.get("ahsd_config")), _as_profile(layer.get("profile"))
        # A profile's budget was chosen under the cap on regret that `calibrate` was given.
        calibrated = profile and getattr(profile, name, profile.about.get(name))
        for value in (layer.get(name), getattr(config, name), calibrated):
            if value is not None:
                return value
    return None


def as_config(value: object) -> AHSDConfig:
    if value is None or isinstance(value, AHSDConfig):
        return value or AHSDConfig()
    if not isinstance(value, Mapping):
        raise ValueError(f"ahsd_config must be an hf_ahsd.AHSDConfig or a dict, not {value!r}.")
    for name in value:
        if name not in _FINER_SETTINGS:
            raise ValueError(f"ahsd_config has no `{name}`. It has {', '.join(_FINER_SETTINGS)}.")
    return AHSDConfig(**value)


def _as_profile(value: object) -> Profile | None:
    if value is None or isinstance(value, Profile):
        return value
    if isinstance(value, str | os.PathLike):
        return Profile.load(value)
    raise ValueError(f"profile must be the path of a file from `hf-ahsd calibrate`, not {value!r}.")


def _refuse_misspellings(names: Iterable[str]) -> None:
    for name in set(names).difference(OWN_ARGUMENTS):
        if name in _FINER_SETTINGS:
            raise ValueError(f"`{name}` is set with ahsd_config=hf_ahsd.AHSDConfig({name}=...).")
        if name in _SPANNING_CALLS:
            raise ValueError(f"`{name}` spans calls, so it is an argument of hf_ahsd.enable.")
        if close := difflib.get_close_matches(name, OWN_ARGUMENTS, n=1, cutoff=0.8):
            raise ValueError(f"Unknown argument `{name}`. Did you mean `{close[0]}`?")
