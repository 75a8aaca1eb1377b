"""A head with a large vocabulary scores only the likely tokens."""

import pytest
import torch

import hf_ahsd
from hf_ahsd.drafts.heads import output
from tests import tiny
from tests.drafts.heads.test_block_heads import head_for

SIZE, COMMON = 640, 256


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(output, "_FEWEST_COMMON", 32)
    return tiny.build(vocab_size=SIZE)


@pytest.mark.parametrize("precision", [None, "int8"])
@torch.no_grad()
def test_common_tokens_and_a_rows_own_get_their_scores(samples, model, precision, tmp_path):
    head = head_for(model, samples, tmp_path / "head")
    if precision:
        hf_ahsd.pack_weights(model, precision)
    products, states = output.TokenProducts(head, model), torch.randn(2, 3, 32)
    texts = {"a": [5, 600, 7], "b": [300, 9]}
    for _ in range(2):
        for row, text in texts.items():
            products.follow(row, text)
        scores = products(model.lm_head, states, list(texts))
        listed = scores.isfinite()
        for own, text in zip(listed, texts.values(), strict=True):
            assert set(own[0].nonzero().flatten().tolist()) == {*range(COMMON), *text}
        torch.testing.assert_close(scores[listed], model.lm_head(states)[listed], atol=0.1, rtol=0)
        texts["a"].append(450)


@torch.no_grad()
def test_a_text_of_rare_tokens_gets_the_whole_layer_for_as_long_as_it_lasts(
    samples, model, tmp_path
):
    products = output.TokenProducts(head_for(model, samples, tmp_path / "head"), model)
    text = list(range(300, 600))
    for is_whole in (True, False):
        products.follow(0, text)
        assert products(model.lm_head, torch.randn(1, 1, 32), [0]).isfinite().all() == is_whole
        text += [1] * 300


def test_the_answer_stays_the_same(samples, model, tmp_path):
    head, inputs = head_for(model, samples, tmp_path / "head"), tiny.batch([9, 5], vocabulary=SIZE)
    assert output.plan_cut(head, model).common == COMMON
    assert tiny.assert_equals_plain(model, head, inputs, max_new_tokens=20).ahsd_stats.draft_passes
