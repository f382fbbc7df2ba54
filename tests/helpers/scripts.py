"""Run Python in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from numbasht._compiler.cuda import libdevice_path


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


def need_cuda_extra():
    """Skip the calling module unless CUDA kernels can be compiled."""
    try:
        libdevice_path()
    except ImportError:
        pytest.skip("needs the cu12 or cu13 extra", allow_module_level=True)
