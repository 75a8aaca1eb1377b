"""`hf-ahsd quantize`: saves a model in int8 or int4, and says what that cost."""

import argparse
import math
import signal
import sys

import torch
import transformers
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from hf_ahsd.cli.export.quantized_folder import check_writable, save_folder
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.executor.recount import recount
from hf_ahsd.frontend.bulk.generate_batch import generate_batch
from hf_ahsd.io.loading.pair import Pair, plain_settings, tokenizer_of
from hf_ahsd.io.loading.setup import Setup
from hf_ahsd.io.loading.target import checkpoint_of, load_target
from hf_ahsd.kernels.timings.float_products import faster_products
from hf_ahsd.quantize.configs import Int4Config
from hf_ahsd.quantize.int4.conversion import check_convertible, convert_to_int4
from hf_ahsd.quantize.packing import pack_weights
from hf_ahsd.quantize.registration import mark_as_quantized
from hf_ahsd.support.checkpoint_files import checkpoint_files
from hf_ahsd.support.memory import drop_unedited_pages
from hf_ahsd.support.model_kinds import is_multimodal
from hf_ahsd.support.pretrained import is_speech_model

_CPU = torch.device("cpu")
_PROMPTS = (
    "Explain why the sky is blue, for a child of ten.",
    "Write a Python function that merges two sorted lists.",
    "A train covers 180 km in 2.5 hours. What is its average speed? Show your work.",
    "Write a short story about a lighthouse keeper.",
    "What are the advantages and the drawbacks of nuclear power?",
    "Write a polite email that asks a colleague to move a meeting.",
    "How do I bake bread at home?",
    "Who was Ada Lovelace, and why is she remembered?",
)
_TOKENS_PER_ANSWER = 64


def run(options: argparse.Namespace) -> int:
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # to tidy up
    try:
        _quantize(options)
    finally:
        signal.signal(signal.SIGTERM, before)
    return 0


def _quantize(options: argparse.Namespace) -> None:
    check_writable(folder := options.output)
    loading = {"revision": options.revision, "trust_remote_code": options.trust_remote_code}
    given = {name: getattr(options, name) for name in ("model", "adapter", "no_chat_template")}
    setup = Setup(**given, **loading, device="cpu")
    config = (checkpoint := checkpoint_of(setup)).config
    if getattr(config, "quantization_config", None) and not checkpoint.is_imported:
        raise ValueError(f"{options.model} is quantized already. Give the original model.")
    tokenizer = tokenizer_of(setup)
    pair = Pair(model := _load_in_int8(setup, checkpoint.is_imported), None, tokenizer, setup)
    if setup.adapter is not None:  # its chat template may end a turn with a token of its own
        model.generation_config.eos_token_id = sorted(pair.end_tokens) or None
    companions = [tokenizer]
    if is_multimodal(model) or is_speech_model(config):
        companions.insert(0, transformers.AutoProcessor.from_pretrained(setup.model, **loading))

    progress = None
    if options.precision == "int4":
        recipe = Int4Config(_calibration(pair, options), options.seed or 0)
        check_convertible(model, recipe)
        progress = convert_to_int4(model, recipe)
        mark_as_quantized(model, "int4", checkpoint_files(model))
    save_folder(folder, model, companions, setup)
    if progress:
        progress.delete()
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    print(f"Wrote {folder}, with {size / 1e6:,.1f} MB of weights.", flush=True)
    print(
        "Its loss is not measured, for lack of audio."
        if is_speech_model(config)
        else _describe_loss(pair)
    )


def _load_in_int8(setup: Setup, is_imported: bool) -> PreTrainedModel:
    if setup.adapter is None:
        return load_target(setup, "auto", _CPU, "int8")
    from hf_ahsd.io.loading.adapter import merged  # PEFT is optional

    floats = load_target(setup, "bfloat16" if is_imported else "auto", _CPU)
    pack_weights(model := merged(floats, setup.adapter), "int8")
    return model


def _calibration(pair: Pair, options: argparse.Namespace) -> list[list[int]]:
    if options.data is None:
        return []
    from hf_ahsd.io.data.reader import Source, read_examples  # which needs an extra

    texts = []
    for number, example in enumerate(read_examples(Source.from_options(vars(options))), 1):
        try:
            if example.error:
                raise ValueError(f"{example.error}.")
            texts.append(pair.prompting.encode(example.prompt))
        except ValueError as error:
            raise ValueError(f"Row {number} of {options.data} cannot be used: {error}") from error
    return texts


def _describe_loss(pair: Pair) -> str:
    prompts = [pair.encode(prompt) for prompt in _PROMPTS]
    limit = min(_TOKENS_PER_ANSWER, model_info(pair.model).context - max(map(len, prompts)))
    # The model's own penalties would make it leave its best token on purpose.
    with plain_settings(pair):
        answers = generate_batch(pair.model, prompts, max_new_tokens=limit)
    original = load_target(pair.setup, "auto", _CPU)
    for module in original.modules():  # it is mapped from its file, and need not fit in memory
        module.register_forward_hook(_drop_weights)
    regrets = []
    with faster_products(original)(_TOKENS_PER_ANSWER):
        for prompt, answer in zip(tqdm(prompts, desc="Judging"), answers, strict=True):
            regrets += recount(original, prompt, [answer.tokens])[0].regrets
    if not all(map(math.isfinite, regrets)):
        raise ValueError(f"The scores of {pair.setup.model} hold NaN, so its folder is of no use.")
    share = sum(regret > 0 for regret in regrets) / len(regrets)
    return (
        f"Of {len(regrets)} tokens that it wrote, {share:.1%} are not the original model's choice, "
        f"for a regret of {sum(regrets) / len(regrets):.4f} nats a token."
    )


def _drop_weights(module: torch.nn.Module, *_: object) -> None:
    for weight in module.parameters(recurse=False):
        drop_unedited_pages(weight)
