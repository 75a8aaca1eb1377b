"""Drafts that come with a model, and that transformers knows how to run."""

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from tests import families, tiny


def gemma4_assistant():
    text = families.DECODER | families.MIXED | {"global_head_dim": 16}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    config = AutoConfig.for_model("gemma4_assistant", text_config=text, backbone_hidden_size=32)
    return AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("name", ["gemma4", "gemma4_text"])
def test_gemma4s_assistant_sees_what_it_sees_under_stock(route, name):
    model, draft, inputs = families.pair(name)[0], gemma4_assistant(), families.inputs(name, [7])
    draft.generation_config.num_assistant_tokens = 3
    seen = []
    draft.pre_projection.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    # With two tokens to choose from, even a random draft is often right.
    arguments = inputs | {"max_new_tokens": 16, "suppress_tokens": list(range(2, tiny.VOCABULARY))}
    draft.lm_head.register_forward_hook(lambda *a: a[2].index_fill(-1, torch.arange(2, 48), -1e9))
    ours = route(model, **arguments, assistant_model=draft, max_divergence=0)
    under_ahsd, seen[:] = list(seen), []
    assert torch.equal(ours, model.generate(**arguments, assistant_model=draft))
    assert under_ahsd
    torch.testing.assert_close(under_ahsd, seen, atol=1e-3, rtol=1e-3)


def test_multi_token_prediction(route, monkeypatch):
    settings = families.DECODER | families.HEADS | {"moe_intermediate_size": 8, "num_mtp_layers": 1}
    model = tiny.build("glm4_moe", **settings, n_routed_experts=2, num_experts_per_tok=1)
    head_class = transformers.modeling_layers.MtpModel
    head = head_class(model, 1).eval()
    for weight in head.parameters():
        if all(weight is not own for own in model.parameters()):
            weight.data.normal_(0, 0.2)  # some are left as the memory was
    monkeypatch.setattr(head_class, "from_pretrained", lambda *_, **__: head)
    arguments = tiny.batch([6]) | {"max_new_tokens": 24, "suppress_tokens": list(range(3, 48))}
    arguments |= {"return_dict_in_generate": True, "eos_token_id": None}
    ours = route(model, **arguments, use_mtp=True, max_divergence=0)
    assert torch.equal(ours.sequences, model.generate(**arguments).sequences)
    assert ours.ahsd_stats.accepted > 0


def test_a_block_drafter_runs_natively(route, model):
    shape = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 8, "num_hidden_layers": 1}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "target_layer_ids": [0, 1]}
    config = transformers.MuseGlimmerAssistantConfig(**shape, block_size=4, mask_token_id=47)
    drafter, contexts = transformers.MuseGlimmerAssistantModel(config).eval(), []
    drafter.register_forward_pre_hook(
        lambda _, args, kwargs: contexts.append(kwargs["context_hidden_states"]), with_kwargs=True
    )
    arguments = tiny.batch([6]) | {"max_new_tokens": 24, "suppress_tokens": list(range(3, 48))}
    arguments |= {"return_dict_in_generate": True}
    drafting = {"assistant_model": drafter, "speculation_type": "dflash"}
    ours = route(model, **arguments, **drafting, max_divergence=0)
    assert torch.equal(ours.sequences, model.generate(**arguments).sequences)
    assert ours.ahsd_stats.accepted > 0
    # It has seen the states of the kept tokens, each once.
    states, seen = (
        model(ours.sequences, output_hidden_states=True).hidden_states,
        torch.cat(contexts, 1),
    )
    expected = torch.cat(states[1:], -1)[:, : seen.shape[1]]
    torch.testing.assert_close(seen, expected, atol=1e-3, rtol=1e-3)
