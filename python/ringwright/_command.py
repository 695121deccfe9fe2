"""Runs the `ringwright` command, which does all the work."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence

# A failed workload is a result too, and has status 1.
RESULT_STATUSES = (0, 1)
# A sweep puts its values first.
PLACE = re.compile(
    r"(?:with .*?: )?(?P<file>[^-\s][^\n]*?):(?P<line>\d+): (?P<cause>.*)", re.DOTALL
)


class Error(Exception):
    """Bad input, or a call that comes too late. `file` and `line` are None if none is at fault."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        place = PLACE.fullmatch(message)
        self.cause: str = place["cause"] if place else message
        self.file: str | None = place["file"] if place else None
        self.line: int | None = int(place["line"]) if place else None


@functools.cache
def executable() -> str:
    """The command of this installation, whose folder a notebook may not have on its path."""
    for package in importlib.metadata.distributions(name="ringwright"):
        for file in package.files or []:
            path = str(file.locate())
            if file.parts[-2:] == ("bin", "ringwright") and os.path.exists(path):
                return path
    found = shutil.which("ringwright")
    if found is None:
        raise Error("the `ringwright` command is neither installed with this package nor on PATH")
    return found


def key_at(indented_json: str, line: int) -> str:
    """The keys that lead to a line, which means nothing to someone who has given a dict."""
    keys: dict[int, str] = {}
    for text in indented_json.splitlines()[:line]:
        depth = len(text) - len(text.lstrip())
        keys = {at: key for at, key in keys.items() if at < depth}
        if found := re.match(r' *"(.*?)": ', text):
            keys[depth] = found[1]
    return f"in `{'.'.join(keys.values())}`" if keys else "in the scenario"


def run(arguments: Sequence[str], text: str = "", variables: Mapping[str, str] = {}) -> str:
    """Returns what the command prints. `text` is its standard input. Ctrl-C ends it."""
    with subprocess.Popen(
        [executable(), *arguments],
        env={**os.environ, **variables},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
    ) as process:
        try:
            output, notes = process.communicate(text)
        finally:
            # A notebook interrupts only its own process, and lives on.
            process.kill()
            process.wait()
    if process.returncode not in RESULT_STATUSES:
        message = notes.split("error: ", 1)[-1].strip()
        message = re.sub(r"standard input:(\d+)", lambda at: key_at(text, int(at[1])), message)
        raise Error(message or f"the command has ended with status {process.returncode}")
    sys.stderr.write(notes)
    return output


def version() -> str:
    return run(["--version"]).split()[-1]
