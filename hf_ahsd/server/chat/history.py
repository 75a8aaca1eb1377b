"""Turns a request's messages into a prompt, in a form that the model's chat template takes."""

import functools
import itertools
import secrets
from collections.abc import Iterator, Sequence

from hf_ahsd.io.data.records import Chat
from hf_ahsd.io.loading.prompting import Prompting
from hf_ahsd.server.chat.formats import Format, spelled
from hf_ahsd.server.chat.messages import template_message, template_tool
from hf_ahsd.server.chat.rewrites import (
    alternating,
    merged,
    one_call_a_turn,
    systems_as_user,
    texts_before_calls,
    texts_in_call_names,
    tools_as_text,
    with_instruction,
    with_plain_parameters,
    without_reasoning,
)
from hf_ahsd.server.protocol import ChatRequest, Function, Json, note_left_out

_TRIAL = "a_trial_text"


class History:
    def __init__(self, prompting: Prompting, format: Format, system: str | None) -> None:
        """`system` serves for requests that have no system message."""
        self._prompting, self._format, self._system = prompting, format, system

    def prompt(self, body: ChatRequest, functions: Sequence[Function]) -> list[int]:
        """Raises ValueError. Whatever the request's texts spell out, they stay text."""
        prompting = self._prompting
        if not prompting.has_template:
            raise ValueError("The prompt is a list of messages, and no chat template is in use.")
        chat, tools = self._messages(body), list(map(template_tool, functions))
        variables = self._variables(body)
        prompting.check_text([chat, tools, variables])
        chat, tools, variables = prompting.control_tokens.as_text([chat, tools, variables])
        begun = chat.pop() if body.continue_final_message else None
        if not chat or (begun and (begun["role"] != "assistant" or "tool_calls" in begun)):
            raise ValueError(
                "continue_final_message needs a question, and then an assistant's text."
            )
        refusals = []
        for messages, offered in self._forms(chat, tools):
            try:
                text = self._render(messages, variables | {"tools": offered or None})
            except ValueError as error:
                refusals.append(error)
            else:
                return prompting.control_tokens.encode(self._continued(text, begun))
        raise refusals[0]

    def _render(self, chat: Chat, variables: Json) -> str:
        """Some templates drop the text beside calls, or put it last and end the model's turn."""
        if self._shows["text before calls"]:
            return self._prompting.render(chat, variables)
        fence = secrets.token_hex(16).upper()
        text = self._prompting.render(texts_in_call_names(chat, fence), variables)
        return texts_before_calls(text, fence, self._format)

    def _messages(self, body: ChatRequest) -> Chat:
        chat = list(map(template_message, body.messages))
        if self._system is not None and chat[0]["role"] != "system":
            chat.insert(0, {"role": "system", "content": self._system})
        names = {c["id"]: c["function"]["name"] for m in chat for c in m.get("tool_calls", ())}
        for message in chat:
            if message["role"] == "tool" and message["tool_call_id"] in names:
                message.setdefault("name", names[message["tool_call_id"]])
        return chat

    def _variables(self, body: ChatRequest) -> Json:
        prompting, variables = self._prompting, dict(self._prompting.options)
        prompting.check_variables(body.chat_template_kwargs)
        if body.add_generation_prompt not in (None, not body.continue_final_message):
            raise ValueError(
                "add_generation_prompt is false with continue_final_message, and only then."
            )
        if body.verbosity != "medium":
            note_left_out("their verbosity, for which chat templates have no setting")
        if (effort := body.reasoning_effort) is not None:
            settings = {
                "reasoning_effort": effort,
                "enable_thinking": effort not in ("none", "minimal"),
            }
            settings = {
                name: value for name, value in settings.items() if name in prompting.template
            }
            if not settings and effort != "none":
                if not body.effort_is_hint:
                    raise ValueError(
                        "This model's chat template has no setting for reasoning_effort."
                    )
                note_left_out("their reasoning effort, for which the chat template has no setting")
            variables |= settings
        return variables | body.chat_template_kwargs

    def _forms(self, chat: Chat, tools: list[Json]) -> Iterator[tuple[Chat, list[Json]]]:
        """Ever plainer forms of the same chat. The first leaves out nothing that it says."""
        leading = list(itertools.takewhile(lambda message: message["role"] == "system", chat))
        later = chat[len(leading) :]
        chat = merged(leading) + (later if self._shows["system"] else systems_as_user(later))
        if not self._prompting.knows_tools:
            chat, tools = with_instruction(chat, tools, self._format), []
        if not (self._shows["calls"] and self._shows["results"]):
            chat = tools_as_text(chat, self._format, self._shows["results"])
        elif not self._shows["second calls"]:
            chat = one_call_a_turn(chat)
        yield chat, tools
        yield chat, (tools := [with_plain_parameters(tool, self._takes) for tool in tools])
        yield (chat := [without_reasoning(message) for message in chat]), tools
        yield (chat := alternating(chat)), tools
        yield (chat := alternating(tools_as_text(chat, self._format))), tools
        yield (chat := with_instruction(chat, tools, self._format)), []
        yield alternating(systems_as_user(chat)), []

    @functools.cached_property
    def _shows(self) -> dict[str, bool]:
        """Some templates leave these out without a word."""
        question = {"role": "user", "content": "Hi"}

        def turn(names: list[str], result: str = "") -> Chat:
            calls = [{"function": {"name": name}} for name in names]
            asking = template_message({"role": "assistant", "tool_calls": calls})
            return [
                question,
                asking,
                template_message({"role": "tool", "content": result, "name": "f"}),
            ]

        late = [
            question,
            {"role": "assistant", "content": "Hi"},
            {"role": "system", "content": _TRIAL},
        ]
        chats = {
            "calls": turn([_TRIAL]),
            "second calls": turn(["f", _TRIAL]),
            "results": turn(["f"], _TRIAL),
            "system": [*late, question],
        }
        texts = {name: self._rendered(chat) for name, chat in chats.items()}
        if texts["results"] == self._rendered([*turn(["f"])[:2], question | {"content": _TRIAL}]):
            texts["results"] = ""  # the model could not tell one from the user's words
        spoken = turn([_TRIAL])
        spoken[1]["content"] = "a_spoken_text"
        is_in_order = "a_spoken_text" in self._rendered(spoken).partition(_TRIAL)[0]
        call_start = spelled(self._format.call[0]).partition("NAME")[0]
        if self._rendered(spoken) and not is_in_order and call_start + _TRIAL not in texts["calls"]:
            texts["calls"] = ""  # there is no telling where the text belongs
        shows = {name: _TRIAL in text for name, text in texts.items()}
        return shows | {
            "text before calls": is_in_order or call_start + _TRIAL not in texts["calls"]
        }

    def _takes(self, tool: Json) -> bool:
        return bool(self._rendered([{"role": "user", "content": "Hi"}], tools=[tool]))

    def _rendered(self, chat: Chat, **variables: object) -> str:
        try:
            return self._prompting.render(chat, variables)
        except ValueError:
            return ""

    def _continued(self, text: str, begun: Json | None) -> str:
        """The prompt, and the start of the answer as the model would have written it."""
        if begun is None:
            return text
        opening, closing = map(spelled, self._format.reasoning)
        is_open, reasoning = text.rstrip().endswith(opening.rstrip()), begun.get("reasoning", "")
        if is_open or reasoning:
            text += (
                opening * (not is_open)
                + reasoning
                + closing
                + spelled(self._format.after_reasoning)
            )
        return text + spelled(self._format.answer_opening) + str(begun["content"])
