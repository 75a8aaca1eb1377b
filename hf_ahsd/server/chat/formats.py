"""How each family of models writes its reasoning and its tool calls.

Backticks enclose a marker, which many tokenizers have as one token. Patterns are regular
expressions, and the other texts are literal.
"""

import re
from dataclasses import dataclass

from hf_ahsd.server.chat.arguments import GEMMA, GLM, JSON, PYTHON, QWEN, Syntax, Tagged
from hf_ahsd.support.aliases import Keywords

MARKER = re.compile(r"`([^`\s]+)`")

_NAME = r"(?P<name>[\w.-]+)"
#: A call with no markers counts only as the start of the answer. Later it could be an example.
_BARE_CALL = (
    r"(?<=\A|`</think>`)\s*(?:`<|python_tag|>`)?(?=(?:\x60{3}(?:json)?\s*)?\[?\s*\{\s*"
    r"(?:.type.\s*:\s*.function.\s*,\s*)?(?:.function.\s*:\s*\{\s*)?"
    r"""["']name.\s*:\s*.[\w.-]+.\s*,\s*.(?:arguments|parameters|type).\s*:)"""
)
_MISTRAL_HEADS = ((rf"{_NAME}(?:`[CALL_ID]`\w*)?`[ARGS]`\s*", JSON),)
_NEW_MESSAGE = r"(?:`<|start|>`assistant)?"


@dataclass(frozen=True)
class Format:
    #: A chat template that holds one of these is of this family.
    signs: tuple[str, ...]
    #: What stands before a call's arguments and after them. NAME stands for the function's name.
    call: tuple[str, str]
    #: The patterns between which the model writes one call, or several.
    opening: str
    closing: str
    #: For each way to write a call other than as one JSON object: the pattern up to its
    #: arguments, and their syntax.
    heads: tuple[tuple[str, Syntax], ...] = ()
    #: The syntax of the arguments in `call`, and xgrammar's name for it.
    syntax: Syntax = JSON
    style: str = "json"
    reasoning: tuple[str, str] = ("`<think>`", "`</think>`")
    #: The pattern before the reasoning's opening.
    reasoning_follows: str = r"\A\s*"
    after_reasoning: str = ""
    #: What an answer starts with, and a pattern for all in it that is no text.
    answer_opening: str = ""
    framing: str = "(?!)"
    #: Those within arguments.
    other_markers: str = ""

    @property
    def has_bare_values(self) -> bool:
        return isinstance(self.syntax, Tagged)

    def written_call(self, name: str, arguments: Keywords) -> str:
        before, after = map(spelled, self.call)
        return before.replace("NAME", name) + self.syntax.write(arguments) + after

    @property
    def markers(self) -> list[str]:
        texts = [*self.call, self.opening, self.closing, *self.reasoning, self.framing]
        texts += [self.reasoning_follows, self.other_markers, *(head for head, _ in self.heads)]
        return list(dict.fromkeys(marker for text in texts for marker in MARKER.findall(text)))


HERMES = Format(
    signs=("<tool_call>",),
    call=('`<tool_call>`\n{"name": "NAME", "arguments": ', "}\n`</tool_call>`"),
    opening=rf"\s*`<tool_call>`|{_BARE_CALL}",
    closing="`</tool_call>`",
)
#: In the order in which they are tried.
FORMATS = {
    "gpt-oss": Format(
        signs=("<|channel|>",),
        call=("`<|channel|>`commentary to=functions.NAME `<|constrain|>`json`<|message|>`", ""),
        opening=rf"(?:\A|`<|start|>`assistant|{_NEW_MESSAGE}`<|channel|>`\w+) to=functions\.",
        closing="`<|call|>`|`<|end|>`",
        heads=((rf"{_NAME}[^{{]*?`<|message|>`\s*", JSON),),
        reasoning=("`<|channel|>`analysis`<|message|>`", "`<|end|>`"),
        reasoning_follows=_NEW_MESSAGE,
        after_reasoning="`<|start|>`assistant",
        answer_opening="`<|channel|>`final`<|message|>`",
        framing=rf"{_NEW_MESSAGE}`<|channel|>`(?:final|commentary)(?: to=(?:assistant|user))?"
        r" *(?:`<|constrain|>`)? *[\w/+-]* *`<|message|>`|`<|end|>`",
    ),
    "Gemma 4": Format(
        signs=("<|tool_call>",),
        call=("`<|tool_call>`call:NAME", "`<tool_call|>`"),
        opening=r"\s*`<|tool_call>`",
        closing="`<tool_call|>`",
        heads=((rf"call:{_NAME}\s*(?=\{{)", GEMMA),),
        syntax=GEMMA,
        style="gemma",
        reasoning=("`<|channel>`thought\n", "`<channel|>`"),
        other_markers='`<|"|>`',
    ),
    "Qwen3.5": Format(
        signs=("<function=",),
        call=("`<tool_call>`\n<function=NAME>\n", "\n</function>\n`</tool_call>`"),
        # Models leave out the first tag. In the middle of a line, the second is only mentioned.
        opening=r"\s*`<tool_call>`|(?:\s*\n|(?<=\A|`</think>`|`</tool_call>`|[.:!]))[ \t]*"
        r"(?=<function=)",
        closing="`</tool_call>`",
        heads=((rf"<function={_NAME}>", QWEN),),
        syntax=QWEN,
        style="qwen_xml",
    ),
    "GLM": Format(
        signs=("<arg_key>",),
        call=("`<tool_call>`NAME\n", "\n`</tool_call>`"),
        opening=r"\s*`<tool_call>`",
        closing="`</tool_call>`",
        heads=((rf"{_NAME}(?=[\s<]|\Z)", GLM),),
        syntax=GLM,
        style="glm_xml",
        other_markers="`<arg_key>``</arg_key>``<arg_value>``</arg_value>`",
    ),
    "LFM2": Format(
        signs=("<|tool_call_start|>", "<|tool_list_start|>"),
        # It knows JSON too, and xgrammar has no grammar for Python's calls.
        call=('`<|tool_call_start|>`[{"name": "NAME", "arguments": ', "}]`<|tool_call_end|>`"),
        opening=r"\s*`<|tool_call_start|>`",
        closing="`<|tool_call_end|>`",
        heads=((rf"{_NAME}(?=\()", PYTHON),),
    ),
    "Mistral": Format(
        signs=("[ARGS]",),
        call=("`[TOOL_CALLS]`NAME`[ARGS]`", ""),
        opening=r"\s*`[TOOL_CALLS]`",
        closing="(?=`[TOOL_CALLS]`)",
        heads=_MISTRAL_HEADS,
        reasoning=("`[THINK]`", "`[/THINK]`"),
    ),
    "Mistral 7B": Format(
        signs=("[TOOL_CALLS]",),
        call=('`[TOOL_CALLS]`[{"name": "NAME", "arguments": ', "}]"),
        opening=rf"\s*`[TOOL_CALLS]`|{_BARE_CALL}",
        closing="(?=`[TOOL_CALLS]`)",
        heads=_MISTRAL_HEADS,
    ),
    "Hermes": HERMES,
    "Llama": Format(
        signs=("ipython",),
        call=('{"name": "NAME", "parameters": ', "}"),
        opening=rf"\s*`<|python_tag|>`|{_BARE_CALL}",
        closing="`<|eom_id|>`",
    ),
}


def format_of(template: str) -> Format:
    """A model whose template knows no tools is told to write as Hermes does."""
    fitting = (each for each in FORMATS.values() if any(sign in template for sign in each.signs))
    return next(fitting, HERMES)


def spelled(text: str) -> str:
    return MARKER.sub(r"\1", text)
