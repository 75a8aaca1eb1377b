"""`hf-ahsd quantize`: saves a model in int8, and says what that cost."""

import argparse
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from tqdm.auto import tqdm

from hf_ahsd.bulk.generate_batch import generate_batch
from hf_ahsd.costs.float_products import faster_products
from hf_ahsd.evaluation.recount import recount
from hf_ahsd.introspect.traits import is_multimodal, read_traits
from hf_ahsd.loading.pair import Pair, load_target, plain_settings
from hf_ahsd.loading.setup import Setup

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
    folder: Path = options.output
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} exists and is not an empty folder. Choose another --output.")
    loading = {"revision": options.revision, "trust_remote_code": options.trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(options.model, **loading)
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{options.model} is quantized already. Give the original model.")
    pair = Pair.load(Setup(model=options.model, target_precision="int8", device="cpu", **loading))
    try:
        _save(pair, folder.resolve(), loading)
    except (OSError, SafetensorError) as error:
        raise ValueError(f"{folder} cannot be written: {error}") from error
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    print(f"Wrote {folder}, with {size / 1e6:,.1f} MB of weights.", flush=True)
    print(_describe_loss(pair))
    return 0


def _save(pair: Pair, folder: Path, loading: dict[str, Any]) -> None:
    """Beside the folder first, so that a run that is cut off leaves no half of a model."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
        pair.model.save_pretrained(draft := Path(scratch, "model"))
        pair.tokenizer.save_pretrained(draft)
        if is_multimodal(pair.model):
            transformers.AutoProcessor.from_pretrained(pair.setup.model, **loading).save_pretrained(
                draft
            )
        folder.mkdir(exist_ok=True)
        for file in sorted(draft.iterdir(), key=lambda each: each.name == "config.json"):
            shutil.move(file, folder)


def _describe_loss(pair: Pair) -> str:
    """The original is mapped from its file, so it need not fit in memory beside the int8 model."""
    prompts = [pair.encode(prompt) for prompt in _PROMPTS]
    limit = min(_TOKENS_PER_ANSWER, read_traits(pair.model).context - max(map(len, prompts)))
    # The model's own penalties would make it leave its best token on purpose.
    with plain_settings(pair):
        answers = generate_batch(pair.model, prompts, max_new_tokens=limit)
    original = load_target(pair.setup, "auto", torch.device("cpu"))
    regrets = []
    with faster_products(original)(_TOKENS_PER_ANSWER):
        for prompt, answer in zip(tqdm(prompts, desc="Judging"), answers, strict=True):
            regrets += recount(original, prompt, [answer.tokens])[0].regrets
    share = sum(regret > 0 for regret in regrets) / len(regrets)
    return (
        f"Of {len(regrets)} tokens that it wrote, {share:.1%} are not the original model's choice, "
        f"for a regret of {sum(regrets) / len(regrets):.4f} nats a token."
    )
