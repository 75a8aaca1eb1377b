"""A save that is killed leaves nothing behind for good."""

import subprocess
import sys

from hf_ahsd.support.saving import save_files, staging_folder

KILLED = """
import os, pathlib, sys
from hf_ahsd.support.saving import save_files
write = lambda path: (path.write_text("half"), os.kill(os.getpid(), 9))
save_files({pathlib.Path(sys.argv[1]): write}, bool)
"""


def test_the_next_save_removes_what_a_killed_one_left_and_spares_a_running_one(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path / "a"]).returncode == -9
    assert any(tmp_path.iterdir())
    save_files({tmp_path / "a": ["whole"]}, bool)
    assert [each.name for each in tmp_path.iterdir()] == ["a"]
    with staging_folder(tmp_path) as running:
        save_files({tmp_path / "b": ["whole"]}, bool)
        assert running.exists()
