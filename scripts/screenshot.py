#!/usr/bin/env python3
"""Runs the terminal interface in tmux, and saves its screen as docs/screenshot.svg.

Needs tmux, and `pip install rich`.
"""

import io
import subprocess
import tempfile
import time
from pathlib import Path

from rich.console import Console
from rich.text import Text

ROOT = Path(__file__).resolve().parent.parent
COLUMNS, LINES = 100, 24
ARGUMENTS = ["sim", "leaked-groups", "--tui"]


def screen_showing(tmux: list[str], words: str) -> str:
    for _ in range(100):
        screen = subprocess.check_output([*tmux, "capture-pane", "-p", "-e"], text=True)
        if words in screen:
            return screen
        time.sleep(0.1)
    raise TimeoutError(f"the screen never showed {words!r}")


def main() -> None:
    subprocess.run(["cargo", "build", "--release"], cwd=ROOT, check=True)
    with tempfile.TemporaryDirectory() as folder:
        tmux = ["tmux", "-u", "-S", f"{folder}/socket"]
        size = ["-x", str(COLUMNS), "-y", str(LINES)]
        program = str(ROOT / "target/release/ringwright")
        subprocess.run([*tmux, "new-session", "-d", *size, program, *ARGUMENTS], check=True)
        try:
            screen_showing(tmux, "Remedies")
            subprocess.run([*tmux, "send-keys", "1"], check=True)
            screen = screen_showing(tmux, "GROWING")
        finally:
            subprocess.run([*tmux, "kill-server"], check=False)
    console = Console(record=True, width=COLUMNS, file=io.StringIO(), force_terminal=True)
    console.print(Text.from_ansi(screen.rstrip("\n")), no_wrap=True)
    picture = console.export_svg(title=" ".join(["ringwright", *ARGUMENTS]), unique_id="screen")
    # The picture stands alone, without the web font that rich links to.
    start, end = picture.index("@font-face"), picture.index(".screen-matrix")
    (ROOT / "docs/screenshot.svg").write_text(picture[:start] + picture[end:])


if __name__ == "__main__":
    main()
