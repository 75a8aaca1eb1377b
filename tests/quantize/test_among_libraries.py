"""An int8 model does what other code asks of it, or refuses before anything has changed."""

import copy

import peft
import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from transformers import SwitchTransformersConfig, SwitchTransformersForConditionalGeneration

from tests import tiny
from tests.kernels.test_kernels import error
from tests.quantize.test_checkpoint import logits
from tests.quantize.test_int8 import packed


@pytest.fixture(params=[False, True], ids=["untied", "tied"])
def floats(request):
    return tiny.build(vocab_size=257, tie_word_embeddings=request.param).bfloat16()


@pytest.fixture
def model(floats):
    return packed(copy.deepcopy(floats))


def test_the_evaluation_harness_scores_and_generates(model, floats):
    pair = Instance("loglikelihood", {}, ("One two", " three four"), 0)
    ours, theirs = (HFLM(each, tokenizer=tiny.byte_tokenizer()) for each in (model, floats))
    [(score, _)], [(expected, _)] = (each.loglikelihood([pair]) for each in (ours, theirs))
    assert score == pytest.approx(expected, rel=0.02) and score != expected
    request = Instance("generate_until", {}, ("One", {"until": [], "max_gen_toks": 6}), 0)
    assert ours.generate_until([request])[0]


@pytest.mark.parametrize("size", [300, 200])
def test_tying_changes_nothing_and_the_vocabulary_can_be_resized(model, size):
    before = logits(model)
    model.tie_weights()
    assert torch.equal(logits(model), before)
    model.resize_token_embeddings(size)
    after = logits(model)
    assert after.shape[-1] == size
    assert error(after[..., :200], before[..., :200]) < 0.03
    tiny.assert_equals_plain(model, None, tiny.batch([5]), max_new_tokens=8)


@pytest.mark.parametrize("way", ["PeftModel", "load_adapter"])
def test_a_lora_adapter_loads(model, floats, way, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    plain, tuned = logits(floats), peft.get_peft_model(floats, config)
    tuned.save_pretrained(tmp_path)
    if way == "PeftModel":
        model = peft.PeftModel.from_pretrained(model, tmp_path)
    else:
        model.load_adapter(str(tmp_path))
    assert error(logits(model), logits(tuned)) < 0.12 < error(logits(model), plain)
    tiny.assert_equals_plain(model, None, tiny.batch([5]), max_new_tokens=12)


def test_other_weights_can_be_loaded_as_floats_or_as_int8(model, floats):
    other = tiny.noised(floats, 0.5)
    state, expected = copy.deepcopy(other.state_dict()), logits(packed(other))
    for each in (state, other.state_dict()):
        (clone := copy.deepcopy(model)).load_state_dict(each)
        assert torch.equal(logits(clone), expected)


def test_what_is_refused_changes_nothing(model):
    before, layer = logits(model), model.model.layers[0].mlp.up_proj
    attempts = [
        lambda: model.to("meta"),
        lambda: model.model.to("meta"),
        lambda: layer.weight.data[:10].zero_(),
        lambda: layer.weight.data.__setitem__(slice(10), 0),
        lambda: layer.weight.detach().T.mul_(2),
        lambda: torch.nn.init.normal_(layer.weight),
        lambda: torch.add(layer.weight, 1, out=layer.weight),
        lambda: setattr(layer.weight, "data", torch.zeros(48, 32)),
    ]
    for attempt in attempts:
        with pytest.raises(RuntimeError, match="A quantized model cannot be"):
            attempt()
        assert torch.equal(logits(model), before)


def test_a_new_weight_and_an_edit_to_the_embedding_take_effect(model, floats):
    tiny.ahsd(model, None, tiny.batch([5]), max_new_tokens=4)
    for each in (model, floats):
        each.get_input_embeddings().weight.data[:100] *= 2
        weight = torch.linspace(-0.2, 0.2, 48 * 32).view(48, 32).bfloat16()
        each.model.layers[0].mlp.up_proj.weight = torch.nn.Parameter(weight)
    assert torch.equal(logits(model), logits(packed(floats)))
    tiny.assert_equals_plain(model, None, tiny.batch([5]), max_new_tokens=12)


def test_a_wide_router_stays():
    shape = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 4, "num_experts": 16}
    layers = {"num_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
    config = SwitchTransformersConfig(vocab_size=48, num_decoder_layers=2, **shape, **layers)
    model = packed(SwitchTransformersForConditionalGeneration(config).eval())
    kinds = {name: type(each) for name, each in model.named_modules()}
    assert {kind for name, kind in kinds.items() if name.endswith("classifier")} == {
        torch.nn.Linear
    }
    assert torch.nn.Linear not in {kind for name, kind in kinds.items() if name.endswith(".wi")}
