"""What would make a GPU wait, counted on a CPU: reads, uploads, launches and slow attention."""

import contextlib
import functools
import statistics
from collections import Counter
from pathlib import Path

import pytest
import torch
import torchgen
import yaml
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from hf_ahsd.drafts.forward import DraftForward
from hf_ahsd.drafts.proposers.draft_model import ModelProposer
from hf_ahsd.engine.speculator import Speculator
from hf_ahsd.executor import costs as estimate
from hf_ahsd.executor.costs import PassMethod
from hf_ahsd.executor.forward.stock import StockForward
from hf_ahsd.executor.runners.base import ForwardRequest
from hf_ahsd.executor.runners.slots import SlotRunner
from hf_ahsd.kernels.timings import timing
from tests import tiny
from tests.drafts.proposers.test_other_tokenizers import BYTES, MERGED, respelled

pytestmark = pytest.mark.usefixtures("without_core")

READS = {"tolist", "item", "__bool__", "__int__", "__float__", "__index__", "cpu", "nonzero"}
UPLOADS = {"tensor", "new_tensor", "as_tensor"}
DECODING = {
    "greedy": {},
    "sampled trees": {"do_sample": True},
    "sampled chains": {"do_sample": True, "config": {"siblings": False}},
}
# Ceilings for two layers. Each row is judged, and drawn for, with launches of its own.
LAUNCHES = {"propose": 80, "_verify": 170}
LAUNCHES_PER_ROW = {"greedy": 4, "sampled trees": 18, "sampled chains": 60}


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts, self.attention = Counter(), []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        self.counts.update({"reads": name in READS, "uploads": name in UPLOADS})
        if name == "scaled_dot_product_attention":
            named = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False))
            self.attention.append({"attn_mask": None} | named | (kwargs or {}))
        return function(*args, **(kwargs or {}))


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.operations[function] += not function.is_view
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def counting_steps(monkeypatch):
    """The counts of each draft step and each verification."""
    steps, frombuffer = {"propose": [], "_verify": []}, torch.frombuffer
    with Calls() as calls, Launches() as launches:
        monkeypatch.setattr(
            torch,
            "frombuffer",
            lambda *a, **k: calls.counts.update(["uploads"]) or frombuffer(*a, **k),
        )

        def counted(method):
            def run(*arguments):
                calls.counts.clear()
                launches.operations.clear()
                result = list(method(*arguments) or ())
                steps[method.__name__].append(
                    dict(calls.counts, launches=launches.operations.total())
                )
                return result

            return run

        monkeypatch.setattr(ModelProposer, "propose", counted(ModelProposer.propose))
        monkeypatch.setattr(Speculator, "_verify", counted(Speculator._verify))
        yield steps


@pytest.mark.parametrize("decoding", DECODING)
@pytest.mark.parametrize("rows", [1, 8])
def test_a_step_reads_once_and_uploads_once(model, draft, rows, decoding, monkeypatch):
    inputs = tiny.batch(range(5, 5 + rows))
    tiny.ahsd(model, draft, inputs, max_new_tokens=3)  # builds the lean copy
    with counting_steps(monkeypatch) as steps:
        tiny.ahsd(model, draft, inputs, 0.1, max_new_tokens=24, **DECODING[decoding])
    for name, (_, *counts) in steps.items():  # the first also checks that the lean copy is current
        assert len(counts) > 3
        assert max(each.get("reads", 0) for each in counts) == 1
        assert max(each.get("uploads", 0) for each in counts) == 1
        most = LAUNCHES[name] + rows * LAUNCHES_PER_ROW[decoding]
        assert max(each["launches"] for each in counts) <= most


def test_what_reaches_attention(model, draft):
    tiny.ahsd(model, draft, tiny.batch([4]), max_new_tokens=3)  # the trials have other shapes
    with Calls() as calls:
        tiny.ahsd(model, draft, tiny.batch([70]), max_new_tokens=60)
    prefills = [each for each in calls.attention if each["query"].shape[2] >= 70]
    assert len(prefills) == 4  # two layers of each model
    assert all(each["attn_mask"] is None and each["is_causal"] for each in prefills)
    assert {each["key"].shape[1] for each in calls.attention} == {model.config.num_key_value_heads}
    spans = {each["key"].shape[2] for each in calls.attention if each["attn_mask"] is not None}
    assert spans
    assert all(span % 16 == 0 for span in spans)


@pytest.mark.parametrize("lean", [False, True])
@pytest.mark.parametrize("kind", ["llama", "qwen2"])
@torch.no_grad()
def test_rows_that_are_no_neighbours_read_their_lanes_in_place(kind, lean):
    model = tiny.build(kind)
    forward = DraftForward(model, PassMethod("lean")) if lean else StockForward(model)
    runner, texts = SlotRunner(forward, slots=4), tiny.unpadded(tiny.batch([9, 4, 6, 5]))
    runner.forward([ForwardRequest(row, text[:-2]) for row, text in enumerate(texts)])
    with Calls() as calls:
        logits = runner.forward([ForwardRequest(row, texts[row]) for row in (0, 2, 3)])
    buffers = {each.untyped_storage().data_ptr() for each in runner.cache.buffers.values()}
    assert {each["key"].untyped_storage().data_ptr() for each in calls.attention} <= buffers
    expected = [model(torch.tensor([texts[row]])).logits[:, -1] for row in (0, 2, 3)]
    torch.testing.assert_close(
        [each[0] for each in logits], [each[0] for each in expected], atol=1e-4, rtol=1e-4
    )


def test_an_accelerators_costs_follow_what_was_measured_on_it(monkeypatch):
    monkeypatch.setattr(timing, "_WIDTH", 64)
    monkeypatch.setattr(timing, "_STREAMED_BYTES", 2**16)
    state = torch.get_rng_state()
    speeds = timing.accelerator_speeds(torch.device("cpu"), torch.float32)
    assert min(speeds) > 0
    assert torch.equal(torch.get_rng_state(), state)

    model = tiny.build()
    monkeypatch.setattr(type(model), "device", torch.device("cuda"))
    weight_bytes = sum(each.nbytes for each in model.parameters() if each.dim() == 2) - 48 * 32 * 4
    for bandwidth in (10, 100):
        slow = timing.Speeds(bytes=bandwidth, products=1e9, launches=1e9, uploads=1)
        monkeypatch.setattr(estimate, "accelerator_speeds", lambda *_, slow=slow: slow)
        assert estimate.estimate_cost(model)(1) == pytest.approx(weight_bytes / bandwidth, rel=0.01)


def test_every_operation_of_the_default_path_exists_on_mps(model, draft):
    """By torch's own list of kernels, which a build for any device ships."""
    source = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    listed = {
        each["func"].partition("(")[0]: each
        for each in yaml.load(source.read_bytes(), yaml.CSafeLoader)
    }

    def exists(name):
        entry = listed.get(name, {})
        if "structured_delegate" in entry and exists(entry["structured_delegate"]):
            return True
        back_ends = " ".join(
            entry.get("dispatch", {} if "structured_delegate" in entry else ["Composite"])
        )
        return "MPS" in back_ends.replace("SparseMPS", "") or "Composite" in back_ends

    assert not exists("mkldnn_linear")
    lacking_in_older_torch = {"cummax", "_cummax_helper"}
    with Launches() as launches:
        for arguments in DECODING.values():
            tiny.ahsd(model, draft, tiny.batch([7, 2, 5]), 0.1, max_new_tokens=12, **arguments)
    names = {each.name().removeprefix("aten::") for each in launches.operations}
    assert not names & lacking_in_older_torch
    # The CPU picks its own kernel for attention, where MPS would pick another.
    assert [name for name in sorted(names) if not exists(name) and "_for_cpu" not in name] == []


def test_the_caches_strides_recur_whatever_the_prompts_length(model, draft):
    tiny.ahsd(model, draft, tiny.batch([3]), max_new_tokens=3)  # the trials
    with Calls() as calls:
        for length in (5, 33, 90, 171, 300):
            tiny.ahsd(model, draft, tiny.batch([length]), max_new_tokens=9)
    assert len({each["key"].stride()[1:] for each in calls.attention}) == 1


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_offloaded_weights_cost_their_upload_so_wide_passes_are_nearly_free(place, monkeypatch):
    speeds = timing.Speeds(bytes=1e3, products=1e3, launches=1e9, uploads=10)
    monkeypatch.setattr(estimate, "accelerator_speeds", lambda *_: speeds)
    model = tiny.build()
    model.hf_device_map = {"model.embed_tokens": "cuda:0", "model.layers": place}
    resident = estimate.estimate_cost(model)
    offloaded = estimate.estimate_cost(model.model.layers.to("meta") and model)
    upload = sum(each.nbytes for each in model.model.layers.parameters()) / speeds.uploads
    assert offloaded(1) == pytest.approx(resident(1) + upload, rel=0.01)
    assert offloaded(16) / offloaded(1) < 1.1 < 3 < resident(16) / resident(1)


@pytest.mark.parametrize(
    "setting",
    [
        {"repetition_penalty": 1.3},
        {"no_repeat_ngram_size": 3},
        {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.1},
    ],
)
def test_processors_add_no_wait_and_one_upload_a_row(model, draft, setting, monkeypatch):
    inputs = tiny.batch([9, 4, 6])
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # a CPU takes short cuts that read
    tiny.ahsd(model, draft, inputs, max_new_tokens=3, **setting)
    with counting_steps(monkeypatch) as steps:
        tiny.ahsd(model, draft, inputs, max_new_tokens=24, **setting)
    assert max(each["uploads"] for each in steps["_verify"]) <= 1 + 3
    assert {each["reads"] for each in steps["_verify"] + steps["propose"][1:]} == {1}


def test_a_draft_of_another_tokenizer_waits_as_often_in_any_batch(monkeypatch):
    """Once for the votes of each of its passes, and once for the step's choices."""
    model = tiny.build(vocab_size=len(MERGED))
    draft, texts = respelled(model, MERGED, BYTES), ["some abc", "x a", "cc, ab", "ba"]
    call = functools.partial(
        tiny.ahsd,
        model,
        draft,
        tiny.pad([MERGED.encode(text) for text in texts]),
        tokenizer=MERGED,
        assistant_tokenizer=BYTES,
    )
    call(max_new_tokens=3)
    with counting_steps(monkeypatch) as steps:
        passes = call(max_new_tokens=24).ahsd_stats.draft_passes
    reads = [each["reads"] for each in steps["propose"][1:]]
    assert len(reads) > 10
    assert sum(reads) <= passes + 2 * len(reads)
    assert statistics.median(reads) <= 3
