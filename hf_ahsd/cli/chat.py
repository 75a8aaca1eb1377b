"""`hf-ahsd chat`: a conversation in the terminal."""

import argparse
import contextlib
import itertools
import queue
import signal
import sys
import time
from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.auto_suggest import AutoSuggestFromHistory
from prompt_toolkit.key_binding import KeyBindings

from hf_ahsd.cli.chat_screen import Screen
from hf_ahsd.cli.shared import ahsd_arguments, disk_cache_arguments, read_json_schema
from hf_ahsd.config import AUTO_DRAFT
from hf_ahsd.frontend.routes.enable import enable
from hf_ahsd.io.loading.pair import Pair
from hf_ahsd.io.loading.setup import Setup
from hf_ahsd.server.choice import Piece
from hf_ahsd.server.decoders import Abort, Decoders, Progress
from hf_ahsd.server.jobs import Job, Planner
from hf_ahsd.server.protocol import ApiError, ChatRequest, Json
from hf_ahsd.server.warm_up import warm_up
from hf_ahsd.stats import AHSDStats, note_on_core
from hf_ahsd.support.free_memory import free_memory

_HELP = """\
/clear  forget the conversation
/draft  colour the tokens that were guessed, or stop doing so
/speed  show the speed of each answer, or stop doing so
/bye    leave, as Ctrl+D does
Ctrl+C ends an answer. Alt+Enter begins a new line, and the arrow keys bring earlier ones back."""
_CHOOSING = (
    "The draft is `auto`, which may download a small model from the Hub. `--draft none` goes "
    "without one."
)
_SHARE_FOR_THE_CHAT = 0.25  # of the free memory, for its keys and values between turns


def run(options: argparse.Namespace) -> int:
    if options.tools is not None:
        raise ValueError("The chat runs no tools. For --tools, use `hf-ahsd serve`.")
    if options.draft is options.profile is None:
        options.draft = AUTO_DRAFT
    setup, screen = (
        Setup.from_options(vars(options)),
        Screen(options.show_draft, options.show_speed),
    )
    settings, schema = (
        ahsd_arguments(options) | disk_cache_arguments(options),
        read_json_schema(options),
    )
    if setup.draft == AUTO_DRAFT:
        screen.note(_CHOOSING)
    pair = Pair.load(setup)
    if not pair.prompting.has_template:
        raise ValueError(f"{setup.model} has no chat template in use. Use `hf-ahsd generate`.")
    settings |= {"tokenizer": pair.tokenizer, **pair.draft_arguments}
    memory = int(_SHARE_FOR_THE_CHAT * free_memory(pair.model.device))
    with enable(pair.model, **settings, continuous_batching=1, prefix_cache=memory) as handle:
        handle.shared.freeze()
        warm_up(pair, handle)
        screen.note(note_on_core(handle.last_stats))
        planner = Planner(pair, schema, setup.temperature or 0)
        chat = Chat(planner, Decoders(pair, handle), screen)
        for line in _lines(screen):
            if line.strip() in ("/bye", "/exit", "/quit"):
                break
            chat.take(line)
    return 0


def _lines(screen: Screen) -> Iterator[str]:
    """What the user types. It is kept only in memory."""
    if not sys.stdin.isatty():
        yield from (line.removesuffix("\n") for line in sys.stdin)
        return
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    session = PromptSession[str](">>> ", key_bindings=keys, auto_suggest=AutoSuggestFromHistory())
    screen.note("Type /help for the commands, and /bye to leave.")
    with contextlib.suppress(EOFError):
        while True:
            try:
                line = session.prompt()
            except KeyboardInterrupt:
                screen.note("To leave, type /bye or press Ctrl+D.")
            else:
                yield line


class Chat:
    """Each turn is a job as the server's are, so the prefix cache spares it all but what is new."""

    def __init__(self, planner: Planner, decoders: Decoders, screen: Screen) -> None:
        self._planner, self._decoders, self._screen = planner, decoders, screen
        self._messages: list[Json] = []

    def take(self, line: str) -> None:
        screen, command = self._screen, line.strip()
        if command == "/clear":
            self._messages = []
            screen.note("The conversation is forgotten.")
        elif command == "/draft":
            screen.shows_draft = not screen.shows_draft
            screen.note(screen.legend if screen.shows_draft else "Guessed tokens are not shown.")
        elif command == "/speed":
            screen.shows_speed = not screen.shows_speed
            screen.note(f"The speed is {'' if screen.shows_speed else 'not '}shown.")
        elif command[:1] == "/" and (command[1:].isalpha() or command == "/?"):
            screen.note(_HELP if command in ("/help", "/?") else f"There is no {command}.\n{_HELP}")
        elif command:
            try:
                self._answer({"role": "user", "content": line})
            except (ApiError, ValueError) as error:
                screen.note(f"error: {error}")

    def _answer(self, question: Json) -> None:
        job, start = self._job_that_fits(question), time.perf_counter()
        reports: queue.SimpleQueue[Progress] = queue.SimpleQueue()
        pieces: list[Piece] = []
        abort = self._decoders.start(job, reports.put)
        with _interrupts_call(abort) as interrupts:
            stats = self._show(job, reports, abort, pieces)
        self._screen.end_answer()
        if interrupts:
            self._screen.note("Stopped.")
        elif job.choice.finish_reason == "length":
            self._screen.note("The answer was cut off by --max-new-tokens or a full context.")
        self._screen.speed(stats, time.perf_counter() - start)
        if pieces:
            content, reasoning = (
                "".join(each.text for each in pieces if each.kind == kind)
                for kind in ("content", "reasoning")
            )
            self._messages += [
                question,
                {"role": "assistant", "content": content, "reasoning": reasoning},
            ]

    def _show(
        self, job: Job, reports: "queue.SimpleQueue[Progress]", abort: Abort, pieces: list[Piece]
    ) -> AHSDStats:
        """Shows the answer as it comes, and adds it to `pieces`."""
        while True:
            progress = reports.get()
            if progress.error is not None:
                raise progress.error
            for token, origin in itertools.zip_longest(progress.tokens, progress.origins):
                if not job.choice.has_stopped:
                    pieces += self._screen.show(job.choice.add(token), origin)
            if progress.stats is not None:
                pieces += self._screen.show(job.choice.cut_off(), None)
                return progress.stats
            if job.choice.has_stopped:
                abort()

    def _job_that_fits(self, question: Json) -> Job:
        """The oldest turns make room, but only for a question that then fits."""
        for first in range(0, len(self._messages) + 1, 2):
            request = ChatRequest(messages=[*self._messages[first:], question])
            try:
                [job] = self._planner.jobs(request, cache_salt="")
            except ApiError as error:
                is_too_long = error.body["error"]["code"] == "context_length_exceeded"
                if not is_too_long or first == len(self._messages):
                    raise
            else:
                break
        if first:
            self._screen.note(f"The context is full, so the oldest {first} messages are forgotten.")
            del self._messages[:first]
        return job


@contextlib.contextmanager
def _interrupts_call(abort: Abort) -> Iterator[list[int]]:
    """Ctrl+C ends the answer between two passes, so that what has been read stays cached."""
    interrupts: list[int] = []

    def interrupt(number: int, _: object) -> None:
        interrupts.append(number)
        abort()

    before = signal.signal(signal.SIGINT, interrupt)
    try:
        yield interrupts
    finally:
        signal.signal(signal.SIGINT, before)
