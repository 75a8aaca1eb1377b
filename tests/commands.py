"""Runs the command line, in this process or in others."""

import json
import os
import socket
import subprocess
import sys

from hf_ahsd.cli.main import main


def run(*arguments):
    return main([str(each) for each in arguments])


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
