"""Puts what the jobs write into OpenAI's forms: a stream of chunks, or one response."""

import itertools
import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from hf_ahsd.server.choice import Logprob, Piece
from hf_ahsd.server.jobs import Body
from hf_ahsd.server.protocol import ChatRequest
from hf_ahsd.server.service import Run
from hf_ahsd.server.tools import CALL_START, find_calls

Json = dict[str, Any]


@dataclass
class _Part:
    """Some of a choice, or all of it."""

    index: int
    text: str = ""
    logprobs: list[list[Logprob]] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    reason: str | None = None
    #: How many characters of the choice came before it.
    offset: int = 0


class Reply:
    def __init__(self, body: Body, run: Run, model: str) -> None:
        self._body, self._run = body, run
        self._is_chat = isinstance(body, ChatRequest)
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion" if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._cached: dict[int, int] = {}

    async def whole(self) -> Json:
        choices = [_Part(index) for index in range(len(self._run.jobs))]
        async for part in self._parts():
            choice = choices[part.index]
            choice.text += part.text
            choice.logprobs += part.logprobs
            choice.calls, choice.reason = part.calls, part.reason
        listed = [self._as_choice(each, "message") for each in choices]
        return self._head | {"choices": listed, "usage": self._usage()}

    async def chunks(self) -> AsyncIterator[Json]:
        head = self._head | ({"object": "chat.completion.chunk"} if self._is_chat else {})
        started = set()
        async for part in self._parts():
            choice = self._as_choice(part, "delta")
            if self._is_chat and part.index in started:
                del choice["delta"]["role"]
            started.add(part.index)
            yield head | {"choices": [choice]}
        if self._body.stream_options and self._body.stream_options.include_usage:
            yield head | {"choices": [], "usage": self._usage()}

    async def _parts(self) -> AsyncIterator[_Part]:
        """Text that may turn out to be a tool call is held back until the choice ends."""
        held, sent = [""] * len(self._run.jobs), [0] * len(self._run.jobs)
        async for index, event in self._run:
            functions, part = self._run.jobs[index].functions, _Part(index, offset=sent[index])
            if isinstance(event, Piece):
                text, part.logprobs = held[index] + event.text, event.logprobs
                start = CALL_START.search(text) if functions else None
                cut = start.start() if start else len(text)
                part.text, held[index] = text[:cut], text[cut:]
            else:
                part.text, calls = find_calls(held[index], functions)
                part.calls = (
                    calls if getattr(self._body, "parallel_tool_calls", True) else calls[:1]
                )
                part.reason = "tool_calls" if calls else event.reason
                self._cached[index] = event.cached_tokens
            sent[index] += len(part.text)
            if part.text or part.logprobs or part.reason:
                yield part

    def _as_choice(self, part: _Part, key: str) -> Json:
        choice: Json = {"index": part.index, "logprobs": None, "finish_reason": part.reason}
        if self._run.jobs[part.index].choice.top_logprobs is not None:
            choice["logprobs"] = (_chat_logprobs if self._is_chat else _text_logprobs)(part)
        if not self._is_chat:
            return choice | {"text": part.text}
        message: Json = {"role": "assistant", "content": part.text}
        if part.calls:
            numbered = [{"index": at, **each} for at, each in enumerate(part.calls)]
            calls = numbered if key == "delta" else part.calls
            message |= {"content": part.text or None, "tool_calls": calls}
        return choice | {key: message}

    def _usage(self) -> Json:
        jobs, n = self._run.jobs, self._body.n
        prompt = sum(len(job.prompt) for job in jobs[::n])
        written = sum(job.choice.new_tokens for job in jobs)
        # A prompt counts once. Its later choices find it cached, because its first has read it.
        firsts = range(0, len(jobs), n)
        cached = sum(min(self._cached.get(at + k, 0) for k in range(n)) for at in firsts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def _chat_logprobs(part: _Part) -> Json:
    def described(each: Logprob) -> Json:
        is_whole = "\N{REPLACEMENT CHARACTER}" not in each.token
        spelled = list(each.token.encode()) if is_whole else None
        return {"token": each.token, "logprob": each.logprob, "bytes": spelled}

    content = [
        described(own) | {"top_logprobs": list(map(described, best))}
        for own, *best in part.logprobs
    ]
    return {"content": content}


def _text_logprobs(part: _Part) -> Json:
    tokens = [own.token for own, *_ in part.logprobs]
    return {
        "tokens": tokens,
        "token_logprobs": [own.logprob for own, *_ in part.logprobs],
        "top_logprobs": [dict(reversed(each)) for each in part.logprobs],
        "text_offset": list(itertools.accumulate(map(len, tokens), initial=part.offset))[:-1],
    }
