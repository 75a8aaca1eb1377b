"""The private names that we rely on: each still exists, and only compat.py uses one."""

import ast
import inspect
from pathlib import Path

import peft
import pytest
import torch
from transformers import (
    DynamicCache,
    PrefixConstrainedLogitsProcessor,
    configuration_utils,
    core_model_loading,
    modeling_utils,
)
from transformers.generation import candidate_generator

import hf_ahsd
from hf_ahsd.executor.prompt import intercept
from hf_ahsd.support import compat
from tests import tiny

SOURCES = {
    path: ast.parse(path.read_text()) for path in Path(hf_ahsd.__file__).parent.rglob("*.py")
}
#: Methods of `nn.Module` that our layers override.
OVERRIDDEN = {"_apply", "_load_from_state_dict", "_save_to_state_dict"}
OF_NAMED_TUPLES = {"_asdict", "_fields", "_replace"}


def is_private(name):
    return name.isidentifier() and name[0] == "_" and name[-1] != "_"


def private_names(tree):
    """Attributes, imports, and strings that `getattr` or `hasattr` is given."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from (*node.module.split("."), *(each.name for each in node.names))
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("attr"):
            yield str(getattr(node.args[1], "value", ""))


def own_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name
        elif isinstance(node, ast.AnnAssign):
            yield getattr(node.target, "id", None)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr if getattr(node.value, "id", "") == "self" else None


def test_no_other_module_uses_a_private_name():
    others = [tree for path, tree in SOURCES.items() if path.name != "compat.py"]
    own = {name for tree in others for name in own_names(tree)} | OF_NAMED_TUPLES
    assert {name for tree in others for name in private_names(tree) if is_private(name)} <= own
    assert own & set(filter(is_private, dir(torch.nn.Linear(1, 1)))) == OVERRIDDEN


def test_those_of_a_module():
    layer = torch.nn.Linear(2, 2)
    layer.register_buffer("table", torch.ones(1), persistent=False)
    layer.register_forward_hook(print), layer.register_forward_pre_hook(print)
    assert list(map(len, compat.forward_hooks(layer))) == [1, 1]
    assert list(compat.own_parameters(layer)) == ["weight", "bias"]
    assert set(compat.own_buffers(layer)) == compat.unsaved_buffers(layer) == {"table"}
    assert compat.submodules(torch.nn.Sequential(layer)) == {"0": layer}
    assert compat.written_arguments(torch.ops.aten.add.out, (1, 2), {"out": 3}) == [3]
    edits = compat.edit_count(layer.bias)
    assert compat.edit_count(layer.bias.detach().zero_()) == edits + 1
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert any(compat.GLOBAL_HOOKS)


def test_those_of_compiled_code(model):
    assert compat.uncompiled(torch.compile(model, backend="eager")) is model
    assert getattr(torch.compile(torch.sin, backend="eager"), compat.COMPILED_FROM)
    model.compile(backend="eager")
    assert compat.compiled_call(model)
    graphs, context = (
        compat.compiled_graphs(),
        compat.compiling_context(compat.compiled_call(model)),
    )
    context(lambda each: each + 1)(torch.ones(1))
    assert compat.compiled_graphs() == graphs + 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*quantize")
def test_those_of_other_kinds_of_layer(model):
    dynamic = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    assert compat.DYNAMIC_INT8_WEIGHTS in compat.submodules(dynamic.lm_head)
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    assert set(compat.LORA_SWITCHES) <= set(vars(model.model.layers[0].self_attn.q_proj))
    assert hasattr(tiny.build("gemma3_text").model.norm, compat.NORM_HELPER)


def test_those_of_generate(model):
    arguments = {**tiny.batch([3]), "max_new_tokens": 1, "cache": DynamicCache()}
    prompt = intercept(model.generate, arguments, lambda prepared: prepared)
    assert compat.is_prepared(prompt.config) and not compat.is_prepared(model.generation_config)
    assert compat.is_callers_cache(prompt.cache) and not compat.is_callers_cache(DynamicCache())
    mask = prompt.inputs["attention_mask"]
    assert (compat.dropped_mask_length(prompt.config) if mask is None else mask.shape[1]) == 3
    assert compat.prepared_pad_token(prompt.config) == tiny.PAD
    assert not compat.would_compile(model)(prompt.inputs, prompt.config)
    outputs = compat.prefill(model)(prompt.input_ids, prompt.config, prompt.inputs)
    assert compat.next_inputs(model, outputs, prompt.inputs)["position_ids"][0, -1] == 3
    assert hasattr(model, compat.SAMPLING_LOOP) and hasattr(model, compat.CANDIDATE_FACTORY)
    assert compat.takes_dynamic_cache(model) and compat.takes_attention_back_end(model)
    compat.set_attention_back_end(model.config, "eager")
    assert compat.attention_back_end(model.config) == "eager"
    assert compat.prefix_constraint(PrefixConstrainedLogitsProcessor(print, 2)) == (print, 2)


@pytest.mark.parametrize("name", compat.GENERATOR_STATE)
def test_those_of_candidate_generators(name):
    assert f"self.{name}" in inspect.getsource(candidate_generator)


@pytest.mark.parametrize(
    "name",
    "_is_hf_initialized _weight_conversions _experts_implementation_internal".split(),
)
def test_those_that_are_only_set(name):
    assert name in inspect.getsource(compat)
    modules = modeling_utils, core_model_loading, configuration_utils
    assert any(name in inspect.getsource(each) for each in modules)


def test_the_mark_of_a_parameter():
    compat.mark_as_parameter(tensor := torch.ones(1).as_subclass(type("Own", (torch.Tensor,), {})))
    assert isinstance(tensor, torch.nn.Parameter)
