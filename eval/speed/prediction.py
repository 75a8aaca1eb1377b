"""Rewrites a file of 100 lines with three small edits, with its old text as the prediction."""

from typing import Any

import hf_ahsd
from eval.common import Tally, load, parser

NAMES = (
    "apple birch cedar daisy elder fern grape hazel iris juniper kale lemon maple nettle olive "
    "poppy quince rose sage thyme"
).split()
EDITS = "Rename cedar_cost to pine_cost, iris_cost to lily_cost, and rose_cost to tulip_cost."


def old_file() -> str:
    return "".join(
        f"def {name}_cost(count):\n    price = {7 * at % 23 + 2}\n"
        f"    return count * price {'+-*'[at % 3]} {at + 1}\n\n\n"
        for at, name in enumerate(NAMES)
    )


def main() -> None:
    options = parser(__doc__).parse_args()
    model, draft, tokenizer = load(options)
    hf_ahsd.pack_weights(model, precision="int8")
    request = f"```python\n{old_file()}```\n{EDITS} Answer with the whole file, and nothing else."
    chat = [{"role": "user", "content": request}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    contenders: dict[str, dict[str, Any]] = {
        "no draft, no lookup": {"ahsd_config": {"lookup": False}},
        "prediction": {"prediction": old_file(), "ahsd_config": {"lookup": False}},
        "draft and lookup": {"assistant_model": draft},
        "draft, lookup and prediction": {"assistant_model": draft, "prediction": old_file()},
    }
    texts = set()

    def rewrite(settings: dict[str, Any]) -> int:
        output = hf_ahsd.generate(
            model, **inputs, **settings, tokenizer=tokenizer, max_new_tokens=1024
        )
        tokens = output[0, inputs["input_ids"].shape[1] :]
        texts.add(tokenizer.decode(tokens, skip_special_tokens=True))
        return len(tokens)

    hf_ahsd.generate(model, inputs["input_ids"][:, -8:], assistant_model=draft, max_new_tokens=16)
    tally = Tally(options)
    for name, settings in contenders.items():
        tally.time("rewrite", name, lambda settings=settings: rewrite(settings))
    tally.report()
    for text in texts:
        lines = set(text.splitlines()) - set(old_file().splitlines())
        print(f"One of {len(texts)} different texts has these new lines: {sorted(lines)}")


if __name__ == "__main__":
    main()
