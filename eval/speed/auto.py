"""`assistant_model="auto"` in turns with the choices that a user could make by hand."""

import functools
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_ahsd
from eval.common import Tally, parser, rotated, spec_bench

GROUPS, NEW_TOKENS = ("chat", "math_reasoning", "qa", "translation"), 96
_GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
_CHINESE = (
    "请用中文介绍一下长江，以及它对沿岸城市的影响。",  # noqa: RUF001
    "请用中文写一个关于一位老木匠的短篇故事。",
    "请用中文解释为什么天空是蓝色的。",
    "请用中文给朋友写一封信，邀请他来家里过春节。",  # noqa: RUF001
)


class Case(NamedTuple):
    #: The first is what `auto` is compared with. "draft" stands for --draft.
    by_hand: tuple[str | None, ...]
    #: None stands for --model.
    model: str | None = None
    is_int8: bool = True
    temperature: float = 0
    prompts: tuple[str, ...] = ()


CASES = {
    "reference": Case(("draft", None)),
    "reference in bf16": Case(("draft", "self"), is_int8=False),
    "granite": Case((None,), _GRANITE),
    "granite in bf16": Case((None,), _GRANITE, is_int8=False),
    "135M": Case((None,), "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "135M in bf16": Case((None,), "HuggingFaceTB/SmolLM2-135M-Instruct", is_int8=False),
    "Chinese": Case((None,), prompts=_CHINESE),
    "sampling at 1.2": Case((None,), temperature=1.2),
    "3B, Chinese": Case((None,), _SMOLLM3, prompts=_CHINESE),
    "3B, sampling at 1.2": Case((None,), _SMOLLM3, temperature=1.2),
}


def write(model: Any, draft: Any, case: Case, prompt: list[int], limit: int) -> int:
    ids, arguments = torch.tensor([prompt]), {"do_sample": False, "max_new_tokens": limit}
    if case.temperature:
        arguments |= {"do_sample": True, "temperature": case.temperature, "top_k": 0, "seed": 0}
        arguments["min_new_tokens"] = limit  # since each contender writes another text
    mask = torch.ones_like(ids)
    output = hf_ahsd.generate(model, ids, attention_mask=mask, assistant_model=draft, **arguments)
    return output.shape[1] - len(prompt)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = arguments.parse_args()
    names, tally = vars(options).pop("cases"), Tally(options)
    draft = AutoModelForCausalLM.from_pretrained(options.draft, dtype=options.dtype)
    for name in names:
        source = (case := CASES[name]).model or options.model
        int8 = hf_ahsd.Int8Config() if case.is_int8 else None
        model = AutoModelForCausalLM.from_pretrained(
            source, dtype=options.dtype, quantization_config=int8
        )
        groups = spec_bench(options.data, tokenizer := AutoTokenizer.from_pretrained(source))
        prompts = [groups[group][0] for group in GROUPS]
        if chats := [[{"role": "user", "content": each}] for each in case.prompts]:
            # SmolLM3 would think in English.
            switches = {"add_generation_prompt": True, "enable_thinking": False}
            prompts = tokenizer.apply_chat_template(chats, **switches)["input_ids"]
        contenders = {
            str(each): functools.partial(write, model, draft if each == "draft" else each, case)
            for each in (*case.by_hand, "auto")
        }
        for contender in contenders.values():
            contender(groups["qa"][-1], 8)
        for turn, prompt in enumerate(prompts):
            for each in rotated(list(contenders), turn):
                tally.time(name, each, functools.partial(contenders[each], prompt, NEW_TOKENS))
    tally.report()


if __name__ == "__main__":
    main()
