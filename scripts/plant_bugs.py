#!/usr/bin/env python3
"""Shows that `ringwright soak` catches bugs: plants each in a copy of the engine, and runs it."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SEEDS = 5000

# What the bug is, its file, the right code and the wrong.
BUGS = [
    (
        "a sender reuses a slot without waiting for its credit",
        "engine/src/plan/cursor.rs",
        "if reused {",
        "if reused && false {",
    ),
    (
        "a failed channel keeps its scratch",
        "engine/src/protocol/executor/mod.rs",
        "self.quiesce(memory)?;\n                self.release_scratch(memory);",
        "self.quiesce(memory)?;",
    ),
    (
        "a failed channel waits for a dead peer to leave",
        "engine/src/protocol/executor/abort.rs",
        "f.cause == Cause::Died",
        "f.cause == Cause::Died && false",
    ),
]


def soak(tree: Path) -> str | None:
    """The finding of the first seed that fails."""
    command = ["cargo", "run", "--quiet", "--release", "--target-dir", str(ROOT / "target/planted")]
    command += ["--", "soak", "--seeds", str(SEEDS), "--json"]
    output = subprocess.run(command, cwd=tree, stdout=subprocess.PIPE, text=True, check=False)
    violation = json.loads(output.stdout)["violation"]
    return f"seed {violation['seed']}: {violation['finding']}" if violation else None


def main() -> int:
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder) / "tree"
        shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns("target", ".*"))
        for description, name, right, wrong in BUGS:
            source = (tree / name).read_text()
            if source.count(right) != 1:
                sys.exit(f"{name} no longer has the code for: {description}")
            (tree / name).write_text(source.replace(right, wrong))
            finding = soak(tree)
            (tree / name).write_text(source)
            print(f"{description}\n  {finding or 'NOT CAUGHT'}", flush=True)
            missed += finding is None
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
