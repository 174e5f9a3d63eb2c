"""Programs that cannot share our environment. Each is installed once, into the tests' cache."""

import re
import subprocess
import sys

from audit.files import cache_folder, locked_for_writing


def installed(requirement, *others, python=sys.executable):
    """The folder of its commands."""
    root = cache_folder() / re.sub(r"[^\w=]", "-", requirement)
    with locked_for_writing(root):
        if not (complete := root / "complete").exists():
            subprocess.run([python, "-m", "venv", "--clear", root], check=True)
            subprocess.run(
                [root / "bin" / "pip", "install", "--quiet", "--no-compile", requirement, *others], check=True
            )
            complete.touch()
    return root / "bin"
