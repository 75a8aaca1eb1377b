"""Tiny random models, and ways to call and to watch them."""

import contextlib
import copy
import dataclasses
import os
import random
import threading
from unittest import mock

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedTokenizerFast,
)

import hf_ahsd
from hf_ahsd.drafts.forward import DraftForward
from hf_ahsd.executor.forward.core import CoreForward
from hf_ahsd.executor.forward.selection import why_not_core
from hf_ahsd.executor.profile import Profile
from hf_ahsd.kernels.timings.curves import Costs, PassCost

#: For the GPU tests and the differential test.
DEVICE = torch.device(os.environ.get("AHSD_TEST_DEVICE", "cpu"))
VOCABULARY = 48
PAD = 0
WINDOW = 4
#: Passes that cost what those of a large target and a small draft do.
PROFILE = Profile(Costs(PassCost((1, 101), (1.0, 2.0)), PassCost((1, 101), (0.05, 0.1))), 0, 0.75)
SELF_PROFILE = dataclasses.replace(PROFILE, acceptance=0.96)

_SHARED = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,  # large enough for the context to change the output
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": PAD,
}
_GQA = {"intermediate_size": 48, "num_key_value_heads": 2}
_MIXED_LAYERS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = {**_GQA, **_MIXED_LAYERS, "head_dim": 8, "tie_word_embeddings": False}
ARCHITECTURES = {
    "llama": _GQA,
    "mistral": {**_GQA, "sliding_window": WINDOW},
    "mixtral": {**_GQA, "num_local_experts": 3},
    "qwen2": {**_GQA, **_MIXED_LAYERS, "use_sliding_window": True},
    "qwen3": {**_GQA, "head_dim": 16},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": None},
    "gemma3_text": _GEMMA,
    "phi3": {**_GQA, "sliding_window": WINDOW},
    "gpt2": {"tie_word_embeddings": False},
    "gpt_neox": {"intermediate_size": 48},
    "opt": {
        "ffn_dim": 48,
        "word_embed_proj_dim": 32,
        "init_std": 0.2,
        "tie_word_embeddings": False,
    },
}
_TITLES = "Llama,Mistral,Mixtral,Qwen2,Qwen3,Gemma 2,Gemma 3 (text),Phi-3,GPT-2,GPT-NeoX,OPT"
TITLES = dict(zip(ARCHITECTURES, _TITLES.split(","), strict=True))


def build(kind="llama", seed=0, attention="sdpa", vocab_size=VOCABULARY, **overrides):
    settings = {**_SHARED, **ARCHITECTURES.get(kind, {}), **overrides}
    config = AutoConfig.for_model(kind, vocab_size=vocab_size, **copy.deepcopy(settings))
    if not MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]._supports_sdpa and attention == "sdpa":
        attention = "eager"  # transformers refuses SDPA for Gemma 2
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


@torch.no_grad()
def noised(model, amount=0.1):
    """A draft that mostly agrees with `model`."""
    draft = copy.deepcopy(model)
    generator = torch.Generator().manual_seed(1)
    for weight in (each for each in draft.parameters() if each.numel() > 1):
        noise = torch.randn(weight.shape, generator=generator).to(weight.device)
        weight += amount * weight.std() * noise
    return draft


@torch.no_grad()
def sharpened(model, factor):
    """The same choices with more confidence. A negative factor makes every choice wrong."""
    draft = copy.deepcopy(model)
    draft.get_output_embeddings().weight *= factor
    return draft


def int4_config(seed=0):
    """With text enough that the model need write none."""
    generator = torch.Generator().manual_seed(0)
    return hf_ahsd.Int4Config(torch.randint(3, 40, (36, 256), generator=generator), seed)


def batch(lengths, seed=0, vocabulary=VOCABULARY):
    """Random prompts, padded on the left."""
    rng = random.Random(seed)
    return pad([[rng.randrange(1, vocabulary) for _ in range(length)] for length in lengths])


def pad(prompts):
    width = max(map(len, prompts))
    return {
        "input_ids": torch.tensor([[PAD] * (width - len(p)) + p for p in prompts]),
        "attention_mask": torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts]),
    }


def on_device(inputs):
    return {name: value.to(DEVICE) for name, value in inputs.items()}


def unpadded(inputs):
    rows = zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
    return [ids[mask.bool()].tolist() for ids, mask in rows]


def ahsd(model, draft, inputs, max_divergence=0, config=None, **arguments):
    """The full output of a call, with its trace. No timing of this machine decides its blocks."""
    arguments.setdefault("profile", SELF_PROFILE if draft == "self" else PROFILE)
    return hf_ahsd.generate(
        model,
        **inputs,
        assistant_model=draft,
        max_divergence=max_divergence,
        ahsd_config=hf_ahsd.AHSDConfig(trace=True, **(config or {})),
        return_dict_in_generate=True,
        **arguments,
    )


def assert_equals_plain(model, draft, inputs, config=None, **arguments):
    output = ahsd(model, draft, inputs, config=config, **arguments)
    assert output.sequences.tolist() == model.generate(**inputs, **arguments).tolist()
    return output


@torch.no_grad()
def recount(model, prompt, new_tokens):
    """Each new token's regret, from one plain pass over the finished text."""
    logits = model(torch.tensor([prompt + new_tokens])).logits[0, len(prompt) - 1 : -1]
    return (logits.amax(-1) - logits[range(len(new_tokens)), new_tokens]).tolist()


@contextlib.contextmanager
def passes_of(model, log=None):
    """Collects the tokens of every pass, padded on the left, on whichever forward it runs."""
    log, inside = [] if log is None else log, threading.local()
    why_not_core(model)  # its trial is no pass of the call

    def note(ids):
        if not getattr(inside, "is_noted", False):
            log.append(ids)

    def watch(kind):
        build, run = kind.__init__, kind.__call__

        def building(forward, source, *arguments):
            build(forward, source, *arguments)
            forward.source = source

        def running(forward, lines, cache):
            if getattr(forward, "source", None) is not model:
                return run(forward, lines, cache)
            note(pad([[place.token for place in line.places] for line in lines])["input_ids"])
            before, inside.is_noted = getattr(inside, "is_noted", False), True
            try:
                return run(forward, lines, cache)
            finally:
                inside.is_noted = before

        undo.enter_context(mock.patch.multiple(kind, __init__=building, __call__=running))

    def hook(_, args, kwargs):
        note(kwargs["input_ids"])

    # Any other hook would take the model off the path that is to be watched.
    hook.__module__ = "transformers.utils.watching"
    with contextlib.ExitStack() as undo:
        undo.enter_context(model.register_forward_pre_hook(hook, with_kwargs=True))
        watch(CoreForward)
        watch(DraftForward)
        yield log


class Recorder:
    """A streamer that keeps what it is given."""

    def __init__(self):
        self.puts, self.ends = [], 0

    def put(self, value):
        self.puts.append(value.tolist())

    def end(self):
        self.ends += 1


def byte_tokenizer():
    """256 byte tokens after one special token, so that characters can span several tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate(["<pad>", *alphabet])}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        eos_token="<pad>",
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
        chat_template="{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}bot:",
    )


def merging_tokenizer():
    """Another vocabulary for the same bytes, in another order and with some longer tokens."""
    merges = [("a", "b"), ("ab", "c"), ("Ġ", "a"), ("c", "c"), ("b", "a")]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=True)
    tokens = [*map("".join, merges), *alphabet, "<end>"]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
