"""Puts what the jobs write into the forms of OpenAI's completions: chunks, or one response."""

import secrets
import string
import time
import uuid
from collections.abc import AsyncIterator, Sequence

from hf_ahsd.server.choice import Piece
from hf_ahsd.server.logprobs import Entry, Logprob
from hf_ahsd.server.protocol import Body, ChatRequest, Json
from hf_ahsd.server.service import Run

_ID_LENGTH = 9  # as Mistral's templates want it


class Reply:
    """The whole reply is the sum of the stream's chunks."""

    #: What follows the last chunk.
    end_of_stream = "data: [DONE]\n\n"

    def __init__(self, body: Body, run: Run, model: str) -> None:
        self._body, self._run = body, run
        self._is_chat = isinstance(body, ChatRequest)
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion" if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        } | ({"service_tier": "default"} if body.service_tier else {})

    async def whole(self) -> Json:
        pieces: list[list[Piece]] = [[] for _ in self._run.jobs]
        async for index, event in self._run:
            pieces[index] += [event] if isinstance(event, Piece) else []
        choices = []
        for index, own in enumerate(pieces):
            ending = self._run.endings.get(index)  # none if the client has hung up
            choice = self._choice(index, own, ending.reason if ending else None)
            choices.append(choice | ({"message": _message(own)} if self._is_chat else {}))
        return self._head | {"choices": choices, "usage": usage_of(self._run, self._body)}

    async def chunks(self) -> AsyncIterator[Json]:
        head = self._head | ({"object": "chat.completion.chunk"} if self._is_chat else {})
        has_usage = self._body.stream_options and self._body.stream_options.include_usage
        #: For each choice that has begun, the number of its latest call.
        latest_calls: dict[int, int] = {}
        async for index, event in self._run:
            pieces, reason = ([event], None) if isinstance(event, Piece) else ([], event.reason)
            choice = self._choice(index, pieces, reason)
            if self._is_chat:
                role = {} if index in latest_calls else {"role": "assistant"}
                call = latest_calls.get(index, -1) + sum(each.kind == "call" for each in pieces)
                latest_calls[index] = call
                choice["delta"] = role | (_delta(pieces[0], call) if pieces else {"content": ""})
            yield head | {"choices": [choice]} | ({"usage": None} if has_usage else {})
        if has_usage:
            yield head | {"choices": [], "usage": usage_of(self._run, self._body)}

    def failure(self, error: Json) -> Json:
        """The last chunk of a stream that has gone wrong."""
        return {"error": error}

    def _choice(self, index: int, pieces: list[Piece], reason: str | None) -> Json:
        choice: Json = {"index": index, "logprobs": None, "finish_reason": reason}
        if self._run.jobs[index].sampling.logprobs:
            entries = [entry for piece in pieces for entry in piece.logprobs]
            choice["logprobs"] = (
                {"content": chat_logprobs(entries)} if self._is_chat else _text_logprobs(entries)
            )
        return choice if self._is_chat else choice | {"text": "".join(p.text for p in pieces)}


def new_call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))


def usage_of(run: Run, body: Body) -> Json:
    jobs, endings, n = run.jobs, run.endings, body.n
    prompt = sum(len(job.prompt) for job in jobs[::n])
    written = sum(job.choice.new_tokens for job in jobs)
    # A prompt counts once. Its later choices find it cached, because its first has read it.
    cached = [endings[at].cached_tokens if at in endings else 0 for at in range(len(jobs))]
    accepted = sum(ending.predicted for ending in endings.values())
    predicted = sum(len(job.prediction) for job in jobs)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": written,
        "total_tokens": prompt + written,
        "prompt_tokens_details": {
            "cached_tokens": sum(min(cached[at : at + n]) for at in range(0, len(jobs), n))
        },
        "completion_tokens_details": {
            "reasoning_tokens": sum(job.choice.parser.reasoning_tokens for job in jobs),
            "accepted_prediction_tokens": accepted,
            "rejected_prediction_tokens": predicted - accepted,
        },
    }


def chat_logprobs(entries: Sequence[Entry]) -> list[Json]:
    def described(each: Logprob) -> Json:
        return {"token": each.token, "logprob": each.logprob, "bytes": list(each.bytes)}

    return [
        described(own) | {"top_logprobs": list(map(described, best))} for own, best, _ in entries
    ]


def _text_logprobs(entries: Sequence[Entry]) -> Json:
    def alternatives(own: Logprob, best: Sequence[Logprob]) -> Json | None:
        return None if own.logprob is None else {e.token: e.logprob for e in [*best, own]}

    return {
        "tokens": [entry.own.token for entry in entries],
        "token_logprobs": [entry.own.logprob for entry in entries],
        "top_logprobs": [alternatives(own, best) for own, best, _ in entries],
        "text_offset": [entry.offset for entry in entries],
    }


def _message(pieces: Sequence[Piece]) -> Json:
    content, reasoning = (
        "".join(p.text for p in pieces if p.kind == k) for k in ("content", "reasoning")
    )
    calls: list[Json] = []
    for kind, text, _ in pieces:
        if kind == "call":
            calls.append(_new_call(text))
        elif kind == "arguments":
            calls[-1]["function"]["arguments"] += text
    message: Json = {"role": "assistant", "content": content or (None if calls else "")}
    message |= {"reasoning_content": reasoning} if reasoning else {}
    return message | ({"tool_calls": calls} if calls else {})


def _delta(event: Piece, call: int) -> Json:
    if event.kind in ("content", "reasoning"):
        return {"content" if event.kind == "content" else "reasoning_content": event.text}
    part = (
        _new_call(event.text) if event.kind == "call" else {"function": {"arguments": event.text}}
    )
    return {"tool_calls": [{"index": call, **part}]}


def _new_call(name: str) -> Json:
    return {"id": new_call_id(), "type": "function", "function": {"name": name, "arguments": ""}}
