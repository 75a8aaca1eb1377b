"""The draft follows xgrammar's and llguidance's grammars, and forced text costs no draft step."""

import json

import llguidance.hf
import pytest
import torch
import xgrammar
from xgrammar.contrib.hf import LogitsProcessor as XGrammarProcessor

import hf_ahsd
from hf_ahsd.cli.main import main
from tests import tiny

TOKENIZER = tiny.byte_tokenizer()
FIELDS = {"a_rather_long_field_name": {"type": "boolean"}, "and_another_one": {"enum": ["x", "yz"]}}
SCHEMA = {
    "type": "object",
    "properties": FIELDS,
    "required": list(FIELDS),
    "additionalProperties": False,
}
ARGUMENTS = {"max_new_tokens": 80, "eos_token_id": tiny.PAD}


def with_xgrammar():
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo.from_huggingface(TOKENIZER))
    return XGrammarProcessor(compiler.compile_json_schema(SCHEMA, any_whitespace=False))


class WithLLGuidance:
    """The library has no processor for transformers. Like most, this makes its matchers late."""

    def __init__(self):
        self.matchers = []

    def __call__(self, ids, scores):
        if not self.matchers:
            options = {"whitespace_flexible": False}
            grammar = llguidance.LLMatcher.grammar_from_json_schema(SCHEMA, options)
            tokenizer = llguidance.hf.from_tokenizer(TOKENIZER)
            self.matchers = [llguidance.LLMatcher(tokenizer, grammar) for _ in ids]
        else:
            for matcher, token in zip(self.matchers, ids[:, -1].tolist(), strict=True):
                matcher.consume_token(token)
        allowed = torch.tensor([list(each.compute_logit_bias()) for each in self.matchers])
        return scores.masked_fill(allowed == 0, -torch.inf)


both = pytest.mark.parametrize("grammar", [with_xgrammar, WithLLGuidance])


@pytest.fixture(scope="module")
def model():
    return tiny.build(vocab_size=len(TOKENIZER))


def parsed(tokens):
    return json.loads(TOKENIZER.decode(tokens, skip_special_tokens=True))


@both
@pytest.mark.parametrize("has_draft", [False, True])
def test_an_unrelated_draft_or_none_still_writes_the_forced_text(model, grammar, has_draft, inputs):
    draft = tiny.build(seed=9, vocab_size=len(TOKENIZER)) if has_draft else None
    output = tiny.ahsd(model, draft, inputs, 0.1, logits_processor=[grammar()], **ARGUMENTS)
    plain = model.generate(**inputs, logits_processor=[grammar()], **ARGUMENTS)
    assert torch.equal(output.sequences, plain)
    assert parsed(plain[0, inputs["input_ids"].shape[1] :]).keys() == FIELDS.keys()
    stats = output.ahsd_stats.rows[0]
    assert stats.tokens_per_target_pass > 2.5
    assert stats.draft_passes < stats.new_tokens / 2


@both
def test_samples_in_a_bulk_run_are_valid(model, grammar):
    arguments = {"assistant_model": tiny.noised(model), "do_sample": True, "progress": False}
    prompts = tiny.unpadded(tiny.batch([3, 8, 5, 2]))
    results = hf_ahsd.generate_batch(
        model, prompts, logits_processor=[grammar()], batch_size=2, **arguments, **ARGUMENTS
    )
    for result in results:
        assert parsed(result.tokens).keys() == FIELDS.keys()
        assert result.stats.tokens_per_target_pass > 4


def test_the_command_line_takes_a_schema(saved_pair, tmp_path, capsys):
    schema, data, output = (tmp_path / name for name in ("schema.json", "in.txt", "out.jsonl"))
    schema.write_text(json.dumps(SCHEMA), encoding="utf-8-sig")
    data.write_text("one\ntwo\n")
    command = ["generate", *saved_pair, "--json-schema", str(schema), "--max-new-tokens", "80"]
    assert main([*command, "one"]) == 0
    answer = capsys.readouterr().out.splitlines()[0]
    bulk = [*command, "--data", str(data), "--output", str(output)]
    assert main(bulk) == 0
    texts = [json.loads(line)["text"] for line in output.read_text().splitlines()]
    assert [json.loads(text).keys() for text in texts] == [FIELDS.keys()] * 2
    assert answer.startswith(texts[0])

    for text, cause in (('{"type": "string"}', "json_schema"), ('{"type": 1', "no usable JSON")):
        schema.write_text(text)
        assert main(bulk) == 2
        assert cause in capsys.readouterr().err.replace("-", "_")
