"""Statistics and traces in a notebook."""

import base64
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from hf_ahsd.stats import AHSDStats, TokenTrace
from hf_ahsd.support.display import COLOURS
from hf_ahsd.support.text_stream import token_texts
from tests import tiny

TEXT = "<script>alert(1)</script> costs $5 or 5 €"


def parsed(markup):
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(markup)
    return tags, "".join(texts)


def test_a_trace_shows_its_text_as_text():
    tokenizer = tiny.byte_tokenizer()
    trace = [TokenTrace(token, "bypassed", 0.9, 0.8) for token in tokenizer(TEXT)["input_ids"]]
    markup = AHSDStats(trace=trace).to_html(tokenizer)._repr_html_()
    tags, text = parsed(markup)
    assert tags == {"p", "span", "img"}
    assert text.endswith(TEXT)
    assert markup.count(COLOURS["bypassed"]) == len(trace) + 1  # the legend has it too


def test_a_character_that_spans_tokens_goes_to_its_last_one():
    tokenizer = tiny.byte_tokenizer()
    tokens = tokenizer("a€b")["input_ids"]
    assert list(token_texts(tokenizer, tokens, True)) == ["a", "", "", "€", "b"]


def test_each_row_gets_a_plot_of_its_threshold(model, draft, inputs):
    stats = tiny.ahsd(model, draft, inputs, 0.2, max_new_tokens=20).ahsd_stats
    images = re.findall(r'base64,(.*?)"', stats.to_html(tiny.byte_tokenizer()))
    for row, image in zip(stats.rows, images, strict=True):
        plot = ElementTree.fromstring(base64.b64decode(image))
        right, bypassed, wrong = (
            len(plot.findall(f".//*[@id='{kind}']//{{*}}use"))
            for kind in ("right", "bypassed", "wrong")
        )
        assert right + bypassed + wrong == sum(t.confidence is not None for t in row.trace) > 0
        assert wrong >= sum(t.confidence is not None and t.divergence > 0 for t in row.trace)
    assert f"new tokens{stats.new_tokens}" in parsed(stats._repr_html_())[1]


def test_a_missing_trace_and_a_fallback_are_explained():
    with pytest.raises(ValueError, match="trace=True"):
        AHSDStats().to_html(tiny.byte_tokenizer())
    assert parsed(AHSDStats(fallback=TEXT)._repr_html_())[1].endswith(TEXT)


def test_token_texts_decode_in_linear_time_and_lose_no_character():
    tokenizer, text, decoded = tiny.byte_tokenizer(), "né 日本語 🙂 x" * 100, []
    tokens = tokenizer.encode(text)
    decode = tokenizer.decode
    tokenizer.decode = lambda ids, **options: decoded.append(len(ids)) or decode(ids, **options)
    assert "".join(token_texts(tokenizer, tokens, True)) == text
    assert sum(decoded) < 30 * len(tokens)


def test_stray_bytes_and_a_tokenizer_in_python_stream_too():
    core = Tokenizer(models.BPE({"<0x41>": 0, "<0xE2>": 1, "x": 2}, []))
    core.decoder = decoders.ByteFallback()
    pieces = token_texts(PreTrainedTokenizerFast(tokenizer_object=core), [0, 1, 2, 2, 1], True)
    assert "".join(pieces) == "A\ufffdxx\ufffd"
    tokenizer = ByT5Tokenizer()
    assert "".join(token_texts(tokenizer, tokenizer.encode(TEXT), True)) == TEXT
