"""Runs kvrelay's command and example programs as a user does."""

import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"
KVRELAY = (sys.executable, "-m", "kvrelay")


def run_python(*arguments):
    """The program's stdout. It must succeed."""
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout


def run_example(name, *arguments):
    return run_python(EXAMPLES / name, *arguments)
