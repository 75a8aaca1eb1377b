"""`hf-ahsd chat`."""

import io
import os
import re
import subprocess
import sys

import pexpect
import pytest

from hf_ahsd.cli.chat import Chat
from hf_ahsd.cli.chat_screen import Screen
from hf_ahsd.frontend.routes.enable import current_handle
from hf_ahsd.server.decoders import Decoders
from hf_ahsd.server.jobs import Planner
from tests.commands import run
from tests.server.scripted import scripted, tokenizer_with
from tests.server.test_agents import MARKERS


@pytest.fixture
def talk(capsys):
    """Sends a line to a model that answers as it is told, and returns what is shown."""
    with scripted(tokenizer_with(MARKERS)) as server:
        decoders = Decoders(server.pair, current_handle(server.pair.model))
        chat = Chat(Planner(server.pair), decoders, Screen(False, False))

        def talk(line, answer=""):
            server.script = answer
            chat.take(line)
            return capsys.readouterr()

        talk.server = server
        yield talk


def test_reasoning_is_shown_apart_and_no_text_drives_the_terminal(talk):
    shown = talk("Hi", "<think>Hm.\x1b[2J</think>Yes\x1b]0;title\x07\x9b1m\r.")
    assert "Thinking...\nHm." in shown.err and shown.out.startswith("Yes")
    assert not re.search("[\x1b\x07\x9b\r]", shown.out + shown.err)


def test_a_turn_reads_only_what_is_new_until_the_chat_is_cleared(talk):
    def tokens_read(line):
        return int(re.findall(r"(\d+) prompt tokens", talk(line, "Fine.").err)[0])

    talk("/speed")
    assert tokens_read("word " * 50) > 250 and tokens_read("And?") < 30
    assert "Fine.<|end|><|turn|>user: And?" in talk.server.prompt
    talk("/clear")
    talk("Anew", "Ok.")
    assert "word" not in talk.server.prompt
    assert "There is no /typo" in talk("/typo").err
    assert talk("/etc/hosts is what?", "A file.").out.startswith("A file.")


def test_a_full_context_costs_the_oldest_turns_but_a_line_that_never_fits_costs_nothing(talk):
    talk("a" * 2500, "One.")
    assert "error: The prompt has" in talk("b" * 5000).err
    assert "oldest 2 messages" in talk("c" * 2500, "Two.").err


def test_lines_from_a_pipe(saved_pair, monkeypatch, capsys):
    options = saved_pair[1], *saved_pair[2:], "--max-new-tokens=8"
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n"))
    assert run("chat", *options) == 0
    answer = capsys.readouterr().out.strip()
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n"))
    assert run("generate", "--model", *options, "-") == 0
    assert answer and capsys.readouterr().out.strip().startswith(answer)


@pytest.mark.slow
def test_in_a_terminal():
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    command = ["-m", "hf_ahsd", "chat", model, "--show-speed", "--show-draft"]
    terminal = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "NO_COLOR": ""}
    with pexpect.spawn(sys.executable, command, encoding="utf-8", timeout=60, env=terminal) as chat:
        chat.expect("`auto`, which may download")
        chat.expect(">>>")
        chat.send("Write the word apple 900 timez\x7fs: apple apple apple apple apple\r")
        chat.expect(r"\x1b\[32m")  # a token that was guessed
        chat.sendintr()
        chat.expect("Stopped.")
        chat.expect(">>>")
        chat.send("\x1b[A")  # the earlier line
        chat.expect("times:")
        chat.sendintr()
        chat.expect("To leave")
        chat.expect(">>>")
        chat.send("/clear\r")
        chat.expect("forgotten")
        chat.expect(">>>")
        chat.send("What is the capital of France? Answer in one word.\r")
        chat.expect("Paris")
        chat.expect("tokens/s")
        chat.expect(">>>")
        chat.sendeof()
        chat.expect(pexpect.EOF)
        assert chat.wait() == 0


@pytest.mark.slow
def test_it_needs_none_of_the_extras(saved_pair):
    extras = "xgrammar starlette uvicorn prometheus_client peft datasets pandas".split()
    script = f"import sys; sys.modules.update(dict.fromkeys({extras}))\n"
    script += "from hf_ahsd.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "chat", *saved_pair[1:], "--max-new-tokens=4"]
    done = subprocess.run(command, input=b"Hi\n", capture_output=True)
    assert done.returncode == 0 and b"cut off" in done.stderr, done.stderr
