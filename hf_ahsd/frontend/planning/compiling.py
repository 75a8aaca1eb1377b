"""Decides whether a call's passes are compiled, and with which settings."""

import copy

from transformers import CompileConfig, StaticCache

from hf_ahsd.executor.abilities import Unsupported, unsupported_runner
from hf_ahsd.executor.compiled.compiler import Compiler, obstacle_to_compiling
from hf_ahsd.executor.compiled.graphs import graphs_of
from hf_ahsd.executor.forward.attention import compiled_parts
from hf_ahsd.executor.kv.padded import self_attention
from hf_ahsd.executor.prompt import Prompt
from hf_ahsd.executor.runners.base import RunnerKind
from hf_ahsd.frontend.planning.settings import Settings
from hf_ahsd.support.compat import compiles_everywhere, would_compile


def plan_compiling(prompt: Prompt, settings: Settings, target: RunnerKind) -> Compiler | None:
    """Raises `Unsupported` if only transformers' own loop would keep a compiled step."""
    if (compiler := _wanted(prompt, settings)) is None:
        return None
    model = prompt.model
    obstacle = obstacle_to_compiling(model)
    if obstacle is None and (target == "chain" or unsupported_runner(model, target)):
        obstacle = "has to run on its own cache in this call"
    if obstacle and settings.compile is None and _has_compiled_step(prompt):
        raise Unsupported(
            f"a static cache asks for a compiled step, and the model {obstacle}, so AHSD cannot "
            "compile its passes (pass `compile=False` to run them uncompiled)"
        )
    graphs = graphs_of(model, compiler)
    if obstacle:
        # A chain runs the user's compiled code as it is.
        if target != "chain" or compiler.users_own is None:
            graphs.say(f"it {obstacle}")
        return None
    return None if graphs.failure else compiler


def _wanted(prompt: Prompt, settings: Settings) -> Compiler | None:
    asked, config = settings.compile, prompt.config.compile_config
    if asked is False or prompt.config.disable_compile:
        return None
    works_ahead = settings.shared is not None and settings.shared.compiles_ahead
    if isinstance(asked, CompileConfig):
        config = asked
    elif config is None and (users_own := Compiler.of_user(prompt.model, works_ahead)):
        return users_own
    can_follow = config is not None and (not prompt.input_ids.is_cpu or compiles_everywhere(config))
    if asked or can_follow or _has_compiled_step(prompt):
        return Compiler(copy.copy(config) or CompileConfig(), works_ahead=works_ahead)
    return Compiler.of_user(prompt.model, works_ahead)


def _has_compiled_step(prompt: Prompt) -> bool:
    """Whether `generate` itself would run one."""
    if type(self_attention(prompt.cache)) is not StaticCache:
        return False
    return bool(
        would_compile(prompt.model)(prompt.inputs, prompt.config) or compiled_parts(prompt.model)
    )
