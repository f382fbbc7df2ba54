"""Run Python in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path


def run_script(script, *arguments, **environment):
    """What it printed. It must end cleanly. A variable given as None is unset."""
    variables = {name: value for name, value in (os.environ | environment).items() if value is not None}
    command = [sys.executable, "-c", textwrap.dedent(script), *arguments]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=variables, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done.stdout
