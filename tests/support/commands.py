"""Runs the `kvrelay` command as a user does."""

import os
import re
import subprocess
import sys

import psutil
from typer.testing import CliRunner

from kvrelay.cli.main import app
from tests.support.clusters import ClusterHandle

COMMAND = [sys.executable, "-m", "kvrelay"]
# A tiny model repeats itself, so with drafts a stream could end before a test has interrupted it.
NO_DRAFTS = ("--speculative-config", '{"method": "none"}')


def kvrelay(*arguments, **variables):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=200)


def kvrelay_here(*arguments):
    """The output of a command that must succeed. It runs in this process, which saves most of a second."""
    run = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert run.exit_code == 0, run.output
    return run.stdout


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Background:
    """A long-running command in a process group of its own, as at a terminal."""

    def __init__(self, *arguments):
        command = [*COMMAND, *map(str, arguments)]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
        self.log = ""

    def read_until(self, pattern):
        while not (found := re.search(pattern, self.log)):
            line = self.process.stderr.readline()
            assert line, f"it ended without printing {pattern!r}:\n{self.log}"
            self.log += line
        return found

    def cluster(self):
        return ClusterHandle(*self.read_until(r"at (http://\S+), and over gRPC at (\S+)\.\n").groups())

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        self.process.stderr.close()
