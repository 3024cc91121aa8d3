import signal
import subprocess
import sys

from pentode.runtime.files.output import whole_file

WRITER = """
import pathlib, sys
from pentode.runtime.files.output import whole_file
with whole_file(pathlib.Path(sys.argv[1])) as file:
    print(file.write(b"theirs"), flush=True)
    input()
"""


def test_a_killed_writers_file_is_removed_and_a_live_ones_is_not(tmp_path):
    def start(name):
        command = [sys.executable, "-c", WRITER, tmp_path / name]
        writer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        writer.stdout.readline()
        return writer

    (tmp_path / ".pentode-notes.partial").write_text("a user's")
    with start("live") as live, start("killed") as killed:
        killed.kill()
        assert killed.wait() == -signal.SIGKILL
        (tmp_path / ".pentode-0123abcd.partial").write_text("with no lock file")
        with whole_file(tmp_path / "outer"), whole_file(tmp_path / "inner"):
            pass
        live.communicate(b"\n")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".pentode-notes.partial", "inner", "live", "outer"]
    assert (tmp_path / "live").read_bytes() == b"theirs"
