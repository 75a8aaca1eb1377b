"""Gets an int8 model in one way, in a fresh process, and prints what that took beyond imports."""

import hashlib
import importlib
import json
import re
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_ahsd


def memory_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def main() -> None:
    way, name, folder, prompt = sys.argv[1:]
    for module in ("models.llama.modeling_llama", "models.gpt2.tokenization_gpt2"):
        importlib.import_module(f"transformers.{module}")
    generate, pack = hf_ahsd.generate, hf_ahsd.pack_weights  # which imports them
    options = {"quantization_config": hf_ahsd.Int8Config()} if way == "quantize" else {}
    ids, imports = torch.tensor([json.loads(prompt)]), memory_mib("VmRSS")

    start = time.perf_counter()
    model = AutoModelForCausalLM.from_pretrained(folder if way == "load" else name, **options)
    if way == "pack":
        pack(model, precision="int8")
    figures: dict[str, object] = {"seconds": time.perf_counter() - start}
    figures["peak MiB"] = memory_mib("VmHWM") - imports
    AutoTokenizer.from_pretrained(folder if way == "load" else name)
    generate(model, input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=1)
    figures["seconds to the first token"] = time.perf_counter() - start
    figures["peak MiB with the first token"] = memory_mib("VmHWM") - imports

    with torch.no_grad():
        figures["logits"] = hashlib.sha256(model(ids).logits.numpy().tobytes()).hexdigest()[:16]
    if way == "quantize":
        model.save_pretrained(folder)
        AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
