"""Drafts with another tokenizer."""

import copy
import random

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

import hf_ahsd
from hf_ahsd.drafts.mapping.runner import MappedRunner
from hf_ahsd.drafts.mapping.spelling import Speller
from hf_ahsd.drafts.mapping.tokenizers import Dictionary, TokenizerMapping
from hf_ahsd.executor.runners.base import ForwardRequest, ModelRunner, NewRow
from hf_ahsd.executor.tree import ROOT, DraftTree
from tests import tiny

BYTES, MERGED = tiny.byte_tokenizer(), tiny.merging_tokenizer()


@torch.no_grad()
def respelled(model, ours, theirs, **settings):
    """The same model for the other tokenizer. It never writes the tokens that are new to it."""
    draft = tiny.build(
        model.config.model_type, attention="eager", vocab_size=len(theirs), **settings
    )
    rows = [ours.get_vocab().get(theirs.convert_ids_to_tokens(id), 0) for id in range(len(theirs))]
    state = model.state_dict()
    draft.load_state_dict({k: v[rows] if len(v) == len(ours) else v for k, v in state.items()})
    return draft


@pytest.mark.parametrize("kind", ["llama", "bloom"])
@pytest.mark.parametrize(("ours", "theirs"), [(BYTES, MERGED), (MERGED, BYTES)])
def test_another_tokenizer_gives_plains_tokens_in_fewer_passes(route, kind, ours, theirs):
    model = tiny.build(kind, attention="eager", vocab_size=len(ours))
    draft = respelled(model, ours, theirs)
    inputs = tiny.pad([ours.encode(text) for text in ("some text", "x", "é, abc")])
    tokenizers = {"tokenizer": ours, "assistant_tokenizer": theirs, "assistant_model": draft}
    arguments = {"max_new_tokens": 30, "return_dict_in_generate": True}
    output = route(model, **inputs, **tokenizers, **arguments, max_divergence=0)
    assert torch.equal(output.sequences, model.generate(**inputs, **arguments).sequences)
    assert output.ahsd_stats.rows[0].target_passes < 20


def test_enable_takes_the_tokenizers_and_sampling_leaves_the_draft_whole():
    model = tiny.build(vocab_size=len(BYTES))
    draft = respelled(model, BYTES, MERGED)
    before = copy.deepcopy(draft.state_dict())
    with hf_ahsd.enable(model, draft, tokenizer=BYTES, assistant_tokenizer=MERGED) as handle:
        model.generate(**tiny.pad([BYTES.encode("text")]), do_sample=True, max_new_tokens=30)
    assert handle.last_stats.accepted > 10
    torch.testing.assert_close(draft.state_dict(), before, rtol=0, atol=0)


def test_a_text_that_outgrows_the_drafts_context_in_its_own_tokens():
    model = tiny.build(vocab_size=len(MERGED))
    draft = tiny.build("gpt2", vocab_size=len(BYTES), max_position_embeddings=16)
    inputs, tokenizers = tiny.pad([MERGED.encode("abc" * 4)]), {"assistant_tokenizer": BYTES}
    fixed = {"adaptive_blocks": False}
    output = tiny.ahsd(
        model, draft, inputs, 0, fixed, tokenizer=MERGED, **tokenizers, max_new_tokens=9
    )
    assert torch.equal(output.sequences, model.generate(**inputs, max_new_tokens=9))


class Oracle(ModelRunner):
    """A draft that knows some texts, but only as its own tokenizer writes them."""

    def __init__(self, tokenizer, odds):
        self.texts = [(tokenizer.encode(text), share) for text, share in odds.items()]
        self.size, self.read = len(tokenizer), 0

    def forward(self, requests):
        [(_, text, tree, nodes)] = requests
        nodes = [ROOT] * (len(text) > self.read) + list(nodes)
        self.read, self.passes = len(text), self.passes + 1
        shares = torch.full((len(nodes), self.size), 1e-9)
        for at, node in enumerate(nodes):
            so_far = list(text) + tree.path(node)
            for tokens, share in self.texts:
                if tokens[: len(so_far)] == so_far and len(tokens) > len(so_far):
                    shares[at, tokens[len(so_far)]] += share
        return [shares.log()]

    def commit_accepted(self, texts):
        self.read = 0


def mapped(ours, theirs, odds, prompt):
    mapping = TokenizerMapping((ours, theirs), (len(ours), len(theirs)))
    runner = MappedRunner(Oracle(theirs, odds), mapping, context=512)
    runner.admit([NewRow(0, prompt)])
    return runner


def votes(ours, theirs, odds, prompt):
    prompt = ours.encode(prompt)
    [[logits]] = mapped(ours, theirs, odds, prompt).forward([ForwardRequest(0, prompt)])
    shares = enumerate(logits.softmax(-1).tolist())
    return {ours.decode([token]): round(share, 2) for token, share in shares if share > 0.015}


def test_a_draft_token_votes_for_the_first_token_of_its_text():
    odds = {"xabc": 4, "xa": 3, "xba": 2, "x<end>": 1}
    assert votes(BYTES, MERGED, odds, "x") == {"a": 0.7, "b": 0.2, "<pad>": 0.1}


def test_votes_move_to_a_token_that_takes_several_of_the_drafts():
    odds = {"xabcd": 5, "xabd": 3, "xad": 2}
    assert votes(MERGED, BYTES, odds, "x") == {"abc": 0.5, "ab": 0.3, "a": 0.2}


def test_a_text_may_end_inside_one_of_the_drafts_tokens():
    odds = {"xabc": 6, "xabd": 2, "xad": 2, "xd": 50}
    assert votes(BYTES, MERGED, odds, "xa") == {"b": 0.8, "d": 0.2}
    assert votes(BYTES, MERGED, odds, "xab") == {"c": 0.75, "d": 0.25}


def test_what_the_target_would_have_joined_to_its_last_token_gets_few_votes():
    assert votes(MERGED, BYTES, {"xabc": 1, "xabd": 1}, "xab") == {"d": 0.98, "c": 0.02}


WORDS = "tide tides tidal moon moonlight 1 12 2024 über München 北京 京都 : . def".split()


def sentence(seed, length):
    rng = random.Random(seed)
    return "".join(rng.choice(WORDS) + rng.choice([" ", " ", "\n", ", "]) for _ in range(length))


def trained(size, in_bytes=True):
    """On the same words, so that only the places of their cuts differ."""
    core, extra = Tokenizer(models.BPE(byte_fallback=not in_bytes)), {}
    if in_bytes:
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
        extra = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=size, show_progress=False, **extra)
    core.train_from_iterator([sentence(0, 500)], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sizes", [(330, 256), (256, 330), (330, 275), (275, 330)])
@pytest.mark.parametrize("as_one_block", [False, True])
def test_a_draft_that_knows_the_text_foretells_every_token(sizes, seed, as_one_block):
    ours, theirs = map(trained, sizes)
    tokens = ours.encode(text := "def " + sentence(seed + 1, 30) + "tide tide")
    start, end = len(ours.encode("def")), len(ours.encode(text.removesuffix(" tide")))
    runner = mapped(ours, theirs, {text: 1}, tokens[:start])
    if as_one_block:
        tree = DraftTree()
        chain = tree.add_chain(tokens[start : end - 1])
        [logits] = runner.forward([ForwardRequest(0, tokens[:start], tree, chain)])
    else:
        rounds = []
        for length in range(start, end):
            rounds += runner.forward([ForwardRequest(0, tokens[:length])])
            runner.commit_accepted([(0, tokens[: length + 1])])
        logits = torch.cat(rounds)
    assert logits.argmax(-1).tolist() == tokens[start:end]


@pytest.mark.parametrize("in_bytes", [True, False])
def test_a_text_is_spelled_as_in_the_middle_of_a_longer_one(in_bytes):
    tokenizer = trained(300 if in_bytes else 70, in_bytes)
    speller = Speller(tokenizer, len(tokenizer))
    for text in (" moonlight tides", "light", " 北京,", "\n"):
        assert speller.join(speller.spell(text.encode())) == text.encode()
    assert list(speller.spell(b" moonlight tides")) == tokenizer.encode(" moonlight tides")


def test_vocabularies_are_indexed_once_and_again_after_a_token_is_added():
    pair, sizes = (tiny.byte_tokenizer(), MERGED), (300, len(MERGED))
    assert (first := Dictionary.of(pair, sizes)) is Dictionary.of(pair, sizes)
    pair[0].add_tokens(["cba"])
    assert first.in_draft[257] == ()
    assert list(Dictionary.of(pair, sizes).in_draft[257]) == MERGED.encode("cba")
