#!/usr/bin/env python3
"""Assemble the PTX into machine code for current GPUs, so that no driver has to compile it.

Needs `pip install nvidia-cuda-nvcc-cu12` 12.8 or later, and no GPU. A build embeds the files if
RINGWRIGHT_CUBINS names their folder.
"""

import argparse
import importlib.metadata
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent
# Each serves its whole generation: Ampere and Ada, Hopper, and the two kinds of Blackwell.
CAPABILITIES = {"kernels": [80, 90, 100, 120], "multicast": [90, 100]}


def for_capability(ptx: str, capability: int) -> str:
    """The PTX has as comments the instructions that older GPUs lack. `images.rs` does the same."""
    if capability < 90:
        return ptx
    return ptx.replace(".target sm_75", ".target sm_90", 1).replace("// sm_90: ", "")


def assemble_module(module: str, folder: Path) -> None:
    ptx = HERE / f"{module}.ptx"
    source = folder / ptx.name
    if source.exists() and source.read_bytes() == ptx.read_bytes():
        return
    folder.mkdir(parents=True, exist_ok=True)
    package = importlib.metadata.distribution("nvidia-cuda-nvcc-cu12")
    ptxas = str(package.locate_file("nvidia/cuda_nvcc/bin/ptxas"))

    def assemble(capability: int) -> None:
        cubin = folder / f"{capability}.cubin"
        with tempfile.NamedTemporaryFile("w", suffix=".ptx") as file:
            file.write(for_capability(ptx.read_text(), capability))
            file.flush()
            subprocess.run([ptxas, f"-arch=sm_{capability}", file.name, "-o", cubin], check=True)

    with ThreadPoolExecutor() as pool:
        list(pool.map(assemble, CAPABILITIES[module]))
    # With this copy, a build refuses machine code of other kernels.
    shutil.copyfile(ptx, source)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    assemble_module("kernels", folder)
    assemble_module("multicast", folder / "multicast")


if __name__ == "__main__":
    main()
