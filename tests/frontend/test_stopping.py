"""Where rows end, and what streamers and stopping criteria get to see."""

import threading

import pytest
import torch
from transformers import TextIteratorStreamer

import hf_ahsd
from tests import tiny

WIDE_OPEN = 1
#: With no cap on regret and no threshold, every draft token that may bypass does.
UNGUARDED = {"fixed_threshold": 0.0, "max_regret": 1000}


def diverging(model):
    return tiny.noised(model, 0.6)


def plain_writing(ours, model, inputs, **arguments):
    """Plain `generate`, made to write our tokens, so that it decides only where they end."""

    def next_token(row, ids):
        return [ours[row, min(len(ids), ours.shape[1] - 1)].item()]

    return model.generate(**inputs, **arguments, prefix_allowed_tokens_fn=next_token)


def new_tokens(output, inputs):
    return output.sequences[:, inputs["input_ids"].shape[1] :].tolist()


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("position", range(8))
def test_an_end_token_inside_a_block(model, inputs, position, as_list):
    token = model.generate(**inputs, max_new_tokens=8)[0, position - 8].item()
    arguments = {"eos_token_id": [47, token] if as_list else token, "max_new_tokens": 16}
    tiny.assert_equals_plain(model, model, inputs, {"adaptive_blocks": False}, **arguments)

    streamer, draft = tiny.Recorder(), diverging(model)
    unstopped = tiny.ahsd(model, draft, inputs, WIDE_OPEN, UNGUARDED, max_new_tokens=16)
    assert unstopped.ahsd_stats.diverged > 0
    token = new_tokens(unstopped, inputs)[0][position]
    arguments["eos_token_id"], ends = ([47, token], {47, token}) if as_list else (token, {token})
    output = tiny.ahsd(model, draft, inputs, WIDE_OPEN, UNGUARDED, streamer=streamer, **arguments)
    rows = new_tokens(output, inputs)
    assert streamer.puts[1:] == [list(column) for column in zip(*rows, strict=True)]
    for row, stats in zip(rows, output.ahsd_stats.rows, strict=True):
        length = next((at + 1 for at, each in enumerate(row) if each in ends), 16)
        assert stats.new_tokens == length
        assert set(row[length:]) <= {tiny.PAD}
        assert all(t.origin not in ("bypassed", "relaxed") for t in stats.trace if t.token in ends)


@pytest.mark.parametrize("budget", [0, WIDE_OPEN])
@pytest.mark.parametrize("end", [0, None], ids=["padded", "unpadded"])
@pytest.mark.parametrize("texts", [["Once upon"], ["Once upon", "a", "time!"]])
def test_stop_strings(route, texts, end, budget):
    tokenizer = tiny.byte_tokenizer()
    model = tiny.build(vocab_size=95)  # the printable ASCII characters
    inputs = tokenizer(
        [text.replace(" ", "_") for text in texts], return_tensors="pt", padding=True
    )
    ours = {"assistant_model": diverging(model), "max_divergence": budget, "ahsd_config": UNGUARDED}
    unstopped = route(model, **inputs, **ours, max_new_tokens=20, eos_token_id=end)
    assert torch.equal(unstopped, model.generate(**inputs, max_new_tokens=20)) == (budget == 0)
    written = tokenizer.batch_decode(unstopped[:, -20:])
    stops = [text[3 + 4 * row : 5 + 4 * row] for row, text in enumerate(written)]
    arguments = {
        "stop_strings": stops,
        "tokenizer": tokenizer,
        "eos_token_id": end,
        "max_new_tokens": 20,
    }
    stopped = route(model, **inputs, **arguments, **ours)
    assert stopped.shape[1] < inputs["input_ids"].shape[1] + 20
    assert torch.equal(stopped, plain_writing(unstopped, model, inputs, **arguments))


class StopAfter:
    """Keeps state: it counts its calls, and stops row r after `5 + 4r` of them."""

    def __init__(self):
        self.seen = []

    def __call__(self, ids, scores, **_):
        self.seen.append((ids.tolist(), None if scores is None else len(scores)))
        return 5 + 4 * torch.arange(len(ids)) <= len(self.seen)


@pytest.mark.parametrize("output_scores", [False, True])
@pytest.mark.parametrize("end", [47, None], ids=["padded", "unpadded"])
@pytest.mark.parametrize("budget", [0, WIDE_OPEN])
def test_a_stateful_criterion_sees_what_plain_shows_it(model, inputs, budget, end, output_scores):
    ours, plain = StopAfter(), StopAfter()
    arguments = {"max_new_tokens": 30, "eos_token_id": end, "output_scores": output_scores}
    output = tiny.ahsd(
        model, diverging(model), inputs, budget, UNGUARDED, stopping_criteria=[ours], **arguments
    )
    assert (output.ahsd_stats.diverged > 0) == (budget > 0)
    arguments |= {"stopping_criteria": [plain], "return_dict_in_generate": True}
    expected = plain_writing(output.sequences, model, inputs, **arguments)
    assert torch.equal(output.sequences, expected.sequences)
    assert ours.seen == plain.seen
    assert all(token.audited for token in output.ahsd_stats.trace)


@pytest.mark.parametrize("budget", [0, WIDE_OPEN])
@pytest.mark.parametrize(
    "limits",
    [
        *[{"max_new_tokens": count} for count in (1, 2, 4, 5)],
        {"max_length": 13},
        {"min_new_tokens": 6, "max_new_tokens": 20, "eos_token_id": list(range(1, 40))},
    ],
)
def test_lengths_equal_plain(model, inputs, limits, budget):
    draft = diverging(model) if budget else model
    ours = tiny.ahsd(model, draft, inputs, budget, UNGUARDED, num_assistant_tokens=4, **limits)
    assert torch.equal(ours.sequences, plain_writing(ours.sequences, model, inputs, **limits))
    assert budget or torch.equal(ours.sequences, model.generate(**inputs, **limits))


def test_a_text_streamer_in_a_thread_joins_to_the_result(route):
    tokenizer, model = tiny.byte_tokenizer(), tiny.build(vocab_size=257)
    text = "naïve 日本語 🙂 end"
    script = tokenizer(text)["input_ids"]
    inputs = tokenizer("Go", return_tensors="pt")
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    arguments = {
        **inputs,
        "assistant_model": tiny.noised(model),
        "max_divergence": WIDE_OPEN,
        "streamer": streamer,
        "max_new_tokens": len(script),
        "prefix_allowed_tokens_fn": lambda _, ids: [script[len(ids) - 2]],
    }
    thread = threading.Thread(target=route, args=(model,), kwargs=arguments)
    thread.start()
    assert "".join(streamer) == text
    thread.join()


@pytest.mark.parametrize("budget", [0, 0.2, WIDE_OPEN])
def test_nothing_streamed_is_taken_back(model, draft, inputs, budget):
    streamer = tiny.Recorder()
    output = tiny.ahsd(
        model, tiny.sharpened(draft, 4), inputs, budget, streamer=streamer, max_new_tokens=40
    )
    assert streamer.puts[0] == inputs["input_ids"].tolist()
    assert torch.tensor(streamer.puts[1:]).T.tolist() == new_tokens(output, inputs)
    assert streamer.ends == 1


@pytest.mark.parametrize(
    "fault", [{"max_divergence": 3}, {"stopping_criteria": [lambda *_: 1 / 0]}]
)
def test_the_stream_ends_once_after_an_exception(model, draft, inputs, fault):
    streamer = tiny.Recorder()
    with pytest.raises((ValueError, ZeroDivisionError)):
        hf_ahsd.generate(
            model, **inputs, assistant_model=draft, streamer=streamer, max_new_tokens=9, **fault
        )
    assert streamer.ends == 1
