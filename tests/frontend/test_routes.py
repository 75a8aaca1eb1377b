"""The ways into AHSD, and how settings reach it."""

import copy
import itertools
import pickle
import subprocess
import sys
import threading

import pytest
import torch
from transformers import GenerationConfig, pipeline

import hf_ahsd
from hf_ahsd import AHSDConfig
from tests import tiny


def test_both_routes_equal_plain(route, model, draft, inputs):
    plain = model.generate(**inputs, max_new_tokens=30, return_dict_in_generate=True)
    arguments = {**inputs, "assistant_model": draft, "max_divergence": 0, "max_new_tokens": 30}
    output = route(model, **arguments, return_dict_in_generate=True)
    assert type(output) is type(plain)
    assert output.keys() == plain.keys()
    assert torch.equal(output.sequences, plain.sequences)
    assert 0 < output.ahsd_stats.target_passes < 25
    assert output.ahsd_stats.trace is None
    assert torch.equal(route(model, **arguments), plain.sequences)


def test_the_callable_route_shows_the_working_forms(model, draft):
    with pytest.raises(ValueError, match=r"(?s)hf_ahsd\.STRATEGY.*hf_ahsd\.enable"):
        model.generate(**tiny.batch([4]), assistant_model=draft, custom_generate=hf_ahsd.generate)


def stats_of(model, *positional, **arguments):
    return model.generate(
        *positional, max_new_tokens=30, return_dict_in_generate=True, **arguments
    ).ahsd_stats


def test_enable_nests_and_a_call_wins_over_it(model, draft):
    ids = tiny.batch([5])["input_ids"]
    open_gate = hf_ahsd.ConfidenceGate(0)
    with hf_ahsd.enable(model, assistant_model=draft, max_divergence=1, gate=open_gate):
        assert stats_of(model, ids).bypassed > 0
        assert stats_of(model, ids, max_divergence=0).bypassed == 0
        assert stats_of(model, ids, assistant_model=None).draft_passes == 0
        with hf_ahsd.enable(model, draft, max_divergence=0):
            assert stats_of(model, ids, ahsd_config=AHSDConfig(allowance=9)).bypassed == 0
        folder = {"custom_generate": hf_ahsd.STRATEGY, "trust_remote_code": True}
        assert stats_of(model, ids, **folder).bypassed > 0
    assert "generate" not in vars(model)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_handles_can_be_disabled_in_any_order(model, draft, order):
    handles = [hf_ahsd.enable(model, draft, max_divergence=budget) for budget in (0.5, 0, 1)]
    for step, at in enumerate(order):
        stats = stats_of(model, tiny.batch([5])["input_ids"])
        assert handles[max(order[step:])].last_stats is stats
        handles[at].disable()
        handles[at].disable()
    assert "generate" not in vars(model)


def test_each_thread_gets_the_settings_of_its_own_block(model, draft):
    found, inside = {}, threading.Barrier(8)

    def work(count):
        with hf_ahsd.enable(model, draft) as handle:
            inside.wait(60)
            model.generate(**tiny.batch([4]), max_new_tokens=count)
        found[count] = handle.last_stats.new_tokens

    threads = [threading.Thread(target=work, args=(count,)) for count in range(1, 9)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {count: count for count in range(1, 9)}
    assert "generate" not in vars(model)


def test_disabling_leaves_a_later_wrapper_in_place(model, draft):
    handle = hf_ahsd.enable(model, draft)
    inner = model.generate
    model.generate = wrapper = lambda **arguments: inner(**arguments)
    handle.disable()
    assert model.generate is wrapper
    output = model.generate(**tiny.batch([4]), max_new_tokens=3, return_dict_in_generate=True)
    assert not hasattr(output, "ahsd_stats")


def test_a_deep_copy_of_an_enabled_model_drives_itself(model, draft):
    hf_ahsd.enable(model, draft)
    clone = copy.deepcopy(model)
    with tiny.passes_of(model) as original, tiny.passes_of(clone) as copied:
        clone.generate(**tiny.batch([5]), max_new_tokens=5)
    assert copied
    assert not original


@pytest.mark.parametrize("through_config", [False, True])
def test_settings_are_honoured_and_no_config_changes(route, model, inputs, through_config):
    draft = copy.deepcopy(model)
    settings = {"num_assistant_tokens": 2, "max_divergence": 1, "max_regret": 9}
    settings |= {
        "max_new_tokens": 20,
        "return_dict_in_generate": True,
        "ahsd_config": AHSDConfig(trace=True, fixed_threshold=0),
    }
    arguments = {"generation_config": GenerationConfig(**settings)} if through_config else settings

    def snapshot():
        return [
            (each.config.to_dict(), each.generation_config.to_dict()) for each in (model, draft)
        ]

    before, weights = snapshot(), copy.deepcopy(draft.state_dict())
    with tiny.passes_of(model) as passes:
        output = route(model, **inputs, assistant_model=draft, **arguments)
    assert max(ids.shape[1] for ids in passes[1:]) == 3
    assert output.ahsd_stats.bypassed > 10
    assert output.ahsd_stats.trace
    assert snapshot() == before
    torch.testing.assert_close(draft.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *[
            ({"max_divergence": bad}, "max_divergence must be a number from 0 to 1")
            for bad in (-0.1, 1.5, float("nan"), "0.02", True)
        ],
        ({"max_divergance": 0.1}, "Did you mean `max_divergence`"),
        ({"generation_config": GenerationConfig(max_divergense=0)}, "Did you mean"),
        ({"allowance": 0}, r"AHSDConfig\(allowance="),
        ({"nonsense": 1}, "nonsense"),
        ({"ahsd_config": 0.02}, "ahsd_config must be"),
        ({"ahsd_config": {"by_pass": False}}, "has no `by_pass`"),
        ({"num_assistant_tokens": -1}, "num_assistant_tokens"),
        ({"assistant_model": "gpt2"}, "must be a loaded model"),
        ({"profile": "missing.json"}, "missing.json"),
        ({"input_ids": torch.zeros(1, 0, dtype=torch.long), "attention_mask": None}, "empty"),
        ({"attention_mask": torch.tensor([[1, 1, 1], [0, 0, 0]])}, "empty"),
        (tiny.batch([513]), "past the model's context of 512"),
    ],
)
def test_bad_input_is_named_before_any_pass(route, model, draft, arguments, message):
    call = {**tiny.batch([3, 3]), "assistant_model": draft, "max_new_tokens": 3, **arguments}
    with tiny.passes_of(model) as passes, tiny.passes_of(draft, passes):
        with pytest.raises(ValueError, match=message):
            route(model, **call)
    assert not passes


@pytest.mark.parametrize(
    "setting",
    [{"allowance": -1}, {"fixed_threshold": 2}, {"bypass": "no"}, {"draft_precision": "int3"}],
)
def test_the_config_validates_itself(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        AHSDConfig(**setting)


def test_enable_validates_at_once(model):
    with pytest.raises(ValueError, match="max_divergence"):
        hf_ahsd.enable(model, max_divergence=2)
    assert "generate" not in vars(model)


def test_an_unused_setting_is_not_ignored_silently(model, draft):
    with pytest.warns(UserWarning, match="does not use `assistant_confidence_threshold`"):
        tiny.ahsd(
            model, draft, tiny.batch([3]), assistant_confidence_threshold=0.5, max_new_tokens=2
        )


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_the_call_after_an_interruption_is_right(model, draft, inputs, error):
    def fail_on_third_pass(*_):
        if len(passes) == 3:
            raise error

    with tiny.passes_of(model) as passes:
        hook = model.model.layers[1].register_forward_pre_hook(fail_on_third_pass)
        with pytest.raises(error):
            tiny.ahsd(model, draft, inputs, max_new_tokens=40)
        hook.remove()
    tiny.assert_equals_plain(model, draft, inputs, max_new_tokens=40)


def test_threads_share_no_state(model, draft):
    batches = [tiny.batch(lengths, seed) for seed, lengths in enumerate([[5], [9, 3], [2], [4, 4]])]
    expected = [model.generate(**batch, max_new_tokens=60).tolist() for batch in batches]
    found, start = {}, threading.Barrier(len(batches))

    def work(index):
        start.wait()
        found[index] = model.generate(**batches[index], max_new_tokens=60).tolist()

    with hf_ahsd.enable(model, draft, max_divergence=0):
        threads = [threading.Thread(target=work, args=(index,)) for index in range(len(batches))]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert found == dict(enumerate(expected))


@pytest.mark.parametrize("batch_size", [1, 3])
def test_the_text_generation_pipeline_equals_plain(batch_size):
    model = tiny.build(vocab_size=257)
    draft = tiny.noised(model)
    generator = pipeline("text-generation", model=model, tokenizer=tiny.byte_tokenizer())
    chats = [[{"role": "user", "content": text}] for text in ("Hi", "What is 2 + 2?", "Why?", "No")]
    arguments = {"max_new_tokens": 16, "do_sample": False, "batch_size": batch_size}
    plain = generator(chats, **arguments)
    with hf_ahsd.enable(model, draft, max_divergence=0):
        with tiny.passes_of(draft) as drafted:
            assert generator(chats, **arguments) == plain
    assert drafted


@pytest.mark.slow
def test_the_package_loads_no_evaluation_library():
    script = (
        "import sys, hf_ahsd; assert 'torch' not in sys.modules\n"
        "for name in hf_ahsd.__all__: getattr(hf_ahsd, name)\n"
        "print(sorted({'datasets', 'evaluate', 'sacrebleu', 'rouge_score'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_the_loaders_arguments_do_not_reach_the_model(model, tmp_path):
    inputs = tiny.batch([4]) | {"max_new_tokens": 3}
    loader = {"revision": "main", "token": False, "cache_dir": tmp_path, "local_files_only": True}
    folder = {"custom_generate": hf_ahsd.STRATEGY, "trust_remote_code": True, "subfolder": ""}
    assert torch.equal(model.generate(**inputs, **loader, **folder), model.generate(**inputs))


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_made_while_enabled_decodes_plainly(model, copier):
    arguments = {**tiny.batch([5]), "max_new_tokens": 30}
    with hf_ahsd.enable(
        model,
        tiny.sharpened(tiny.noised(model, 0.3), 30),
        max_divergence=0.5,
        ahsd_config={"fixed_threshold": 0},
    ):
        clone, lossy = copier(model), model.generate(**arguments)
    assert (
        clone.generate(**arguments).tolist()
        == model.generate(**arguments).tolist()
        != lossy.tolist()
    )
