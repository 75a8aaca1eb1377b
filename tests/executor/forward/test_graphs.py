"""The fixed shapes behind CUDA graphs, with a stand-in for the graph on the CPU."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from hf_ahsd.executor.forward import graphs
from tests import fake_graph, tiny


@pytest.fixture
def captures(monkeypatch, without_core):
    steps = []
    monkeypatch.setattr("hf_ahsd.drafts.forward.check_graphs", lambda *_: None)
    monkeypatch.setattr(graphs, "capture", lambda *a: steps.append(1) or fake_graph.capture(*a))
    monkeypatch.setattr(graphs, "_SHORTEST_SPAN", 32)
    return steps


@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])
def test_padded_steps_draft_the_same_tokens(kind, inputs, captures):
    model = tiny.build(kind)
    draft = tiny.noised(model)
    eager, graphed = (
        tiny.ahsd(model, draft, inputs, config={"cuda_graphs": flag}, max_new_tokens=150).ahsd_stats
        for flag in (False, True)
    )
    assert graphed.to_dict() == eager.to_dict()
    confidences = [[token.confidence or 0 for token in each.trace] for each in (graphed, eager)]
    torch.testing.assert_close(*confidences, atol=1e-4, rtol=0)
    # Two widths, four spans, and some again after the cache has grown.
    assert 0 < len(captures) <= 12


def test_graphs_outlive_their_call(model, draft, captures):
    def call(seed, graphed=True):
        inputs, config = tiny.batch([7, 2, 5], seed), {"cuda_graphs": graphed}
        return tiny.ahsd(
            model, draft, inputs, config=config, max_new_tokens=50
        ).ahsd_stats.to_dict()

    call(0), call(0)  # the first call's buffers grow, and each size has its own graphs
    captured = len(captures)
    assert [call(seed) for seed in (1, 0)] == [call(seed, graphed=False) for seed in (1, 0)]
    assert len(captures) == captured


@pytest.mark.parametrize("has_draft", [True, False])
def test_graphs_are_refused_without_a_draft_on_cuda(model, draft, inputs, has_draft):
    with pytest.raises(ValueError, match="cuda_graphs"):
        tiny.ahsd(
            model,
            draft if has_draft else None,
            inputs,
            config={"cuda_graphs": True},
            max_new_tokens=2,
        )


def test_the_stand_in_notices_a_tensor_that_only_the_step_held():
    def step(held=torch.ones(3)):  # noqa: B008
        return held * 2

    replay, _ = fake_graph.capture(step, None, None)
    assert replay().tolist() == [2, 2, 2]
    del step
    with pytest.raises(AssertionError, match="freed"):
        replay()


def test_captures_share_their_pool_and_their_stream(monkeypatch):
    monkeypatch.setattr(torch, "cuda", cuda := mock.MagicMock())
    cuda.Stream.side_effect = mock.Mock
    _, shared = graphs.capture(list, "cuda", None)
    graphs.capture(list, "cuda", shared)
    (_, _, first), (_, pool, second) = (each.args for each in cuda.graph.call_args_list)
    assert first is second
    assert pool is cuda.CUDAGraph().pool()


def test_threads_capture_one_at_a_time(model, captures, monkeypatch):
    capturing, overlaps = threading.Lock(), []

    def capture(*arguments):
        overlaps.append(capturing.locked())
        with capturing:
            time.sleep(0.2)
            return fake_graph.capture(*arguments)

    def call(draft):
        tiny.ahsd(model, draft, tiny.batch([5]), config={"cuda_graphs": True}, max_new_tokens=8)

    monkeypatch.setattr(graphs, "capture", capture)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(call, [tiny.noised(model) for _ in range(3)]))
    assert overlaps == [False] * 3
