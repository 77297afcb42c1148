"""Runs every example in the released docs against this checkout: python tools/run_released_examples.py"""

import re
import shlex
import subprocess
import sys
import tempfile

RELEASED_COMMIT = "33bc891"


def run_git(*arguments):
    return subprocess.check_output(["git", *arguments], text=True)


def list_commands(path):
    """Return the commands that run the examples of the released file `path`, in order."""
    text = run_git("show", f"{RELEASED_COMMIT}:{path}")
    if path.endswith(".py"):
        return [[sys.executable, "-c", text]]
    blocks = re.findall(r"^```(python|sh)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    program = "\n".join(code for language, code in blocks if language == "python")
    lines = [line for language, code in blocks if language == "sh" for line in code.splitlines()]
    commands = [[sys.executable, "-m", *shlex.split(line)] for line in lines]
    return [[sys.executable, "-c", program], *commands] if program else commands


def main():
    paths = run_git("ls-tree", "--name-only", RELEASED_COMMIT, "README.md", "docs/", "examples/").split()
    failure_count = 0
    for path in paths:
        if not path.endswith((".md", ".py")):
            continue
        with tempfile.TemporaryDirectory() as directory:
            for command in list_commands(path):
                process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
                print(f"{path}: {process.stderr[-2000:] if process.returncode else 'passed'}", flush=True)
                failure_count += process.returncode != 0
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
