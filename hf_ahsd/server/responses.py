"""Puts what a job writes into the form of OpenAI's Responses API: events, or one response."""

import copy
import itertools
import time
import uuid
from collections.abc import AsyncIterator, Iterator

from hf_ahsd.server.choice import Piece
from hf_ahsd.server.protocol import Body, Function, Json
from hf_ahsd.server.replies import chat_logprobs, new_call_id, usage_of
from hf_ahsd.server.responses_request import ResponsesRequest
from hf_ahsd.server.responses_tools import OfferedTool, custom_input
from hf_ahsd.server.service import Run

#: For each kind of text: the type of its item, that item's prefix, and the type of its part.
_ITEMS = {
    "reasoning": ("reasoning", "rs", "reasoning_text"),
    "content": ("message", "msg", "output_text"),
}
_ECHOED = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "store",
}
_ECHOED |= {"temperature", "text", "tool_choice", "tools", "top_p", "truncation", "user"}


class ResponseReply:
    """The whole response is the one in the stream's last event."""

    end_of_stream = ""

    def __init__(self, request: ResponsesRequest, body: Body, run: Run, model: str) -> None:
        self._body, self._run, self._numbers = body, run, itertools.count()
        self._output: list[Json] = []
        self._tools = {each.function.name: each for each in request.offered_tools}
        self._response = request.model_dump(include=_ECHOED) | {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "service_tier": "default",
            "status": "in_progress",
            "output": self._output,
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
        }

    async def whole(self) -> Json:
        async for _ in self.chunks():
            pass
        return self._response

    async def chunks(self) -> AsyncIterator[Json]:
        has_begun = False
        async for _, event in self._run:
            for kind in () if has_begun else ("created", "in_progress"):
                yield self._event(kind, response=self._response)
            has_begun = True
            for chunk in self._add(event) if isinstance(event, Piece) else self._end(event.reason):
                yield chunk

    def failure(self, error: Json) -> Json:
        self._response |= {
            "status": "failed",
            "error": {"code": "server_error", "message": error["message"]},
        }
        return self._event("failed", response=self._response)

    def _add(self, piece: Piece) -> Iterator[Json]:
        if piece.kind == "call":
            tool = self._tools.get(piece.text) or OfferedTool(
                Function.model_construct(), piece.text
            )
            call = {"call_id": new_call_id(), "name": tool.name}
            call |= {"namespace": tool.namespace} if tool.namespace else {}
            if tool.is_custom:
                yield from self._open("custom_tool_call", "ctc", call | {"input": ""})
            else:
                yield from self._open("function_call", "fc", call | {"arguments": ""})
        elif piece.kind == "arguments" and self._output[-1]["type"] == "custom_tool_call":
            self._output[-1]["input"] = text = custom_input(piece.text)
            yield self._about_item("custom_tool_call_input.delta", delta=text)
        elif piece.kind == "arguments":
            self._output[-1]["arguments"] += piece.text
            yield self._about_item("function_call_arguments.delta", delta=piece.text)
        else:
            yield from self._add_text(piece)

    def _add_text(self, piece: Piece) -> Iterator[Json]:
        item_type, prefix, part_type = _ITEMS[piece.kind]
        is_message = item_type == "message"
        if not self._output or self._output[-1]["type"] != item_type:
            own: Json = {"role": "assistant"} if is_message else {"summary": []}
            yield from self._open(item_type, prefix, own | {"content": []})
            part: Json = {"type": part_type, "text": ""}
            self._output[-1]["content"].append(part)
            part |= {"annotations": [], "logprobs": []} if is_message else {}
            yield self._about_item("content_part.added", content_index=0, part=part)
        [part], fields = self._output[-1]["content"], {}
        part["text"] += piece.text
        if is_message:
            fields["logprobs"] = chat_logprobs(piece.logprobs)
            part["logprobs"] += fields["logprobs"]
        yield self._about_item(f"{part_type}.delta", content_index=0, delta=piece.text, **fields)

    def _open(self, kind: str, prefix: str, fields: Json) -> Iterator[Json]:
        yield from self._close("completed")
        item = {"id": f"{prefix}_{uuid.uuid4().hex}", "type": kind, "status": "in_progress"}
        self._output.append(item | fields)
        yield self._event(
            "output_item.added", output_index=len(self._output) - 1, item=item | fields
        )

    def _close(self, status: str) -> Iterator[Json]:
        if not self._output:
            return
        item = self._output[-1]
        item["status"] = status
        if item["type"] == "function_call":
            call = {"name": item["name"], "arguments": item["arguments"]}
            yield self._about_item("function_call_arguments.done", **call)
        if item["type"] == "custom_tool_call":
            yield self._about_item("custom_tool_call_input.done", input=item["input"])
        for part in item.get("content", ()):
            text = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._about_item(f"{part['type']}.done", content_index=0, **text)
            yield self._about_item("content_part.done", content_index=0, part=part)
        yield self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _end(self, reason: str) -> Iterator[Json]:
        status = "incomplete" if reason == "length" else "completed"
        yield from self._close(status)
        usage = usage_of(self._run, self._body)
        self._response["status"] = status
        self._response["incomplete_details"] = (
            {"reason": "max_output_tokens"} if reason == "length" else None
        )
        self._response["usage"] = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": usage["completion_tokens_details"],
            "total_tokens": usage["total_tokens"],
        }
        yield self._event(status, response=self._response)

    def _about_item(self, kind: str, **fields: object) -> Json:
        place = {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}
        return self._event(kind, **place, **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        """An event with copies of its items, since those go on growing."""
        event = {"type": f"response.{kind}", "sequence_number": next(self._numbers)}
        return event | copy.deepcopy(fields)
