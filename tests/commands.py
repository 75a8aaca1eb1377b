"""Runs the command line, in this process or in others."""

import json
import os
import socket
import subprocess
import sys

from hf_ahsd.cli.main import main

#: Tests vary a usual command by naming one of these again, which the command itself would refuse.
_VARIED = ("--model", "--output", "--max-new-tokens", "--batch-size", "--limit", "--precision")


def run(*arguments):
    words = [str(each) for each in arguments]
    for option in _VARIED:
        places = [at for at, word in enumerate(words) if word.partition("=")[0] == option]
        for at in reversed(places[:-1]):
            del words[at : at + (1 if "=" in words[at] else 2)]
    return main(words)


def run_in_two_processes(*arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    interface = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [*launcher, *loopback, "-m", "hf_ahsd", *map(str, arguments), "--device=cpu"]
    subprocess.run(command, check=True, timeout=300, env=os.environ | interface)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
