"""Checks Ringwright's library against every `nccl` symbol that other packages export or use.

    ringwright exec -- python3 scripts/check_nccl_symbols.py [--write-list] [WHEEL...]

Without wheels it downloads the newest NCCL, PyTorch, vLLM and SGLang, about 2 GB. It needs pip and
binutils. `--write-list` adds the symbols to the list that the tests hold the library to.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

PACKAGES = ["nvidia-nccl-cu13", "torch", "vllm", "sglang"]
LIST = Path(__file__).parent.parent / "tests/c_interface/symbols.txt"
# `ncclEp…` belongs to libnccl_ep, a library of its own that is built on the device API.
SYMBOL = re.compile(r"p?nccl(?!Ep[A-Z])[A-Z]\w*")
# Python reaches a function by its name as a string, or as an attribute of the loaded library.
NAME_IN_PYTHON = re.compile(r"""["'.](p?nccl[A-Z]\w*)""")
# vLLM and SGLang declare in this way each function that they will look up.
DECLARED_IN_PYTHON = re.compile(r"""Function\(\s*["'](p?nccl[A-Z]\w*)["']""")


def dynamic_symbols(library: Path, which: str) -> set[str]:
    command = ["nm", "--dynamic", which, "--just-symbols", str(library)]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    names = (line.split("@")[0] for line in listing.splitlines())
    return {name for name in names if SYMBOL.fullmatch(name)}


def read_wheel(wheel: Path) -> tuple[set[str], set[str]]:
    """Returns the symbols that it exports as NCCL or needs, and the names in its Python."""
    symbols: set[str] = set()
    mentioned: set[str] = set()
    with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as folder:
        for member in archive.namelist():
            if member.endswith(".py"):
                source = archive.read(member).decode(errors="replace")
                symbols.update(DECLARED_IN_PYTHON.findall(source))
                mentioned.update(NAME_IN_PYTHON.findall(source))
            elif re.search(r"\.so(\.\d+)*$", member):
                library = Path(archive.extract(member, folder))
                is_nccl = library.name.startswith("libnccl.so")
                which = "--defined-only" if is_nccl else "--undefined-only"
                symbols |= dynamic_symbols(library, which)
                library.unlink()
    return symbols, mentioned


def download(folder: str) -> list[Path]:
    pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
    subprocess.run([*pip, "--quiet", "--dest", folder, *PACKAGES], check=True)
    return sorted(Path(folder).glob("*.whl"))


def write_list(symbols: set[str]) -> None:
    lines = LIST.read_text().splitlines()
    comments = [line for line in lines if line.startswith("#")]
    names = sorted(symbols | (set(lines) - set(comments)))
    LIST.write_text("\n".join(comments + names) + "\n")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("wheels", nargs="*", type=Path)
    parser.add_argument("--write-list", action="store_true")
    arguments = parser.parse_args()
    if "VLLM_NCCL_SO_PATH" not in os.environ:
        parser.error("run this under `ringwright exec`")
    provided = dynamic_symbols(Path(os.environ["VLLM_NCCL_SO_PATH"]), "--defined-only")
    with tempfile.TemporaryDirectory() as folder:
        found = {wheel.name: read_wheel(wheel) for wheel in arguments.wheels or download(folder)}
    needed = set().union(*(symbols for symbols, _ in found.values()))
    for name, (symbols, mentioned) in found.items():
        # A name in Python may be a type's, so it counts only if it is known as a symbol.
        own = symbols | (mentioned & needed)
        print(f"{name}: {len(own)} symbols, missing: {', '.join(sorted(own - provided)) or 'none'}")
    if arguments.write_list:
        write_list(needed)
    return 1 if needed - provided else 0


if __name__ == "__main__":
    sys.exit(main())
