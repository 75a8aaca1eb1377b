"""Exact mode in fp32 on speech, an encoder-decoder and an image, in turns with transformers.

Speech needs `espeak-ng`. Every contender's tokens are compared with plain decoding's.
"""

import argparse
import contextlib
import functools
import json
import subprocess
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont
from scipy.io import wavfile
from scipy.signal import resample_poly

import hf_ahsd
from eval.common import Tally, rotated

#: A case's name, the target, the arguments for a draft or lookup, and a call's inputs.
Case = tuple[str, Any, dict[str, Any], dict[str, Any]]

SPOKEN_WORDS = 75  # about 27 seconds, so that a clip fills most of Whisper's window
SAMPLING_RATE = 16_000


def speak(text: str) -> np.ndarray:
    with tempfile.NamedTemporaryFile(suffix=".wav") as wav:
        subprocess.run(["espeak-ng", "--stdin", "-w", wav.name], input=text.encode(), check=True)
        rate, samples = wavfile.read(wav.name)
    return resample_poly(samples / 2**15, SAMPLING_RATE, rate)


def speech(articles: list[str]) -> Iterator[Case]:
    load = transformers.AutoModelForSpeechSeq2Seq.from_pretrained
    model, draft = (load(f"openai/whisper-{size}", dtype="float32") for size in ("small", "tiny"))
    processor = transformers.AutoProcessor.from_pretrained("openai/whisper-small")
    clips = [speak(" ".join(text.split()[:SPOKEN_WORDS])) for text in articles[:4]]
    for batch in [*([clip] for clip in clips), clips]:
        features = processor(
            batch, sampling_rate=SAMPLING_RATE, return_tensors="pt", return_attention_mask=True
        )
        inputs = {**features, "language": "en", "task": "transcribe", "max_new_tokens": 128}
        yield f"whisper, batch {len(batch)}", model, {"assistant_model": draft}, inputs


def summaries(articles: list[str]) -> Iterator[Case]:
    load = transformers.AutoModelForSeq2SeqLM.from_pretrained
    model, draft = (load(f"google/flan-t5-{size}", dtype="float32") for size in ("base", "small"))
    tokenizer = transformers.AutoTokenizer.from_pretrained("google/flan-t5-base")
    for text in articles[:4]:
        words = text.split()
        for task, count in (("Summarize", 200), ("Translate to German", 40)):
            inputs = tokenizer(f"{task}: {' '.join(words[:count])}", return_tensors="pt")
            yield "flan-t5", model, {"assistant_model": draft}, {**inputs, "max_new_tokens": 96}


def images(articles: list[str]) -> Iterator[Case]:
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype="float32")
    processor = transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False)
    parts = [{"type": "image"}, {"type": "text", "text": "Transcribe the text in this image."}]
    chat = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    for text in articles[:10]:
        page = Image.new("RGB", (512, 512), "white")
        lines = "\n".join(textwrap.wrap(text, 36)[:12])
        ImageDraw.Draw(page).text((16, 16), lines, "black", ImageFont.load_default(26), spacing=12)
        inputs = processor(text=chat, images=[page], return_tensors="pt")
        yield "smolvlm", model, {"prompt_lookup_num_tokens": 10}, {**inputs, "max_new_tokens": 96}


@contextlib.contextmanager
def noting_stock_errors(tally: Tally, case: str, contender: str) -> Iterator[None]:
    """Stock's Whisper draft can pass its last position, and its lookup can guess image tokens."""
    try:
        yield
    except (IndexError, ValueError) as error:
        if contender != "stock":
            raise
        tally.results["stock raised"][case] = repr(error)
        tally.results[case].pop(contender, None)


def main() -> None:
    kinds = {"speech": speech, "summaries": summaries, "images": images}
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("kind", choices=kinds)
    arguments.add_argument("--data", required=True, type=Path, help="Spec-Bench's question.jsonl")
    arguments.add_argument("--output", required=True, type=Path, help="the JSON file to write")
    options = arguments.parse_args()
    rows = map(json.loads, options.data.read_text(encoding="utf-8").splitlines())
    articles = [
        row["turns"][0].removeprefix("Summarize: ")
        for row in rows
        if row["category"] == "summarization"
    ]
    kind, tally = vars(options).pop("kind"), Tally(options)

    for turn, (case, model, drafting, inputs) in enumerate(kinds[kind](articles)):
        contenders = {
            "plain": model.generate,
            "stock": functools.partial(model.generate, **drafting),
            "exact": functools.partial(hf_ahsd.generate, model, **drafting, max_divergence=0),
        }
        if turn == 0:
            for name, generate in contenders.items():
                with noting_stock_errors(tally, case, name):
                    generate(**inputs | {"max_new_tokens": 8})
        # Stock takes only one row.
        if len(inputs["attention_mask"]) > 1 or case in tally.results["stock raised"]:
            del contenders["stock"]
        outputs: dict[str, torch.Tensor] = {}

        def run(name: str, generate: Any, inputs: Any = inputs, outputs: Any = outputs) -> int:
            outputs[name] = generate(**inputs)
            return (
                outputs[name].numel()
                - ("pixel_values" in inputs) * inputs["attention_mask"].numel()
            )

        for name in rotated(list(contenders), turn):
            with noting_stock_errors(tally, case, name):
                tally.time(case, name, functools.partial(run, name, contenders[name]))
        if {"plain", "exact"} <= outputs.keys() and not torch.equal(
            outputs["plain"], outputs["exact"]
        ):
            raise SystemExit(f"{case}: exact mode left plain decoding.")
    tally.report()


if __name__ == "__main__":
    main()
