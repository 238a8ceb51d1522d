"""Runs Python code in a new interpreter."""

import subprocess
import sys
from pathlib import Path

import pipeline


def run_python(code):
    """Run `code` in a new interpreter that can import this checkout, and return its exit code."""
    root = str(Path(pipeline.__file__).parents[1])
    script = f"import sys; sys.path.insert(0, {root!r})\n{code}"
    return subprocess.run([sys.executable, "-c", script], check=False).returncode
