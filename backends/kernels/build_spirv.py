#!/usr/bin/env python3
"""Compile level_zero.clcpp to the SPIR-V that the Level Zero backend embeds.

Needs Debian's clang-15, llvm-spirv-15 and spirv-tools. With --check, fails if the committed
level_zero.spv is out of date, or if Intel's compiler (intel-opencl-icd) cannot build it for a GPU.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
SPIRV = HERE / "level_zero.spv"
CLANG = "clang-15 -c -target spir64 -cl-std=clc++1.0 -O2 -emit-llvm -Xclang -no-opaque-pointers"
# LLVM's passes make instructions that SPIR-V lacks. The driver's compiler runs its own.
PLAIN = "-Xclang -disable-llvm-passes"
DEVICES = ["pvc", "dg2"]


def run(words: str, *paths: Path, folder: str) -> None:
    if subprocess.run([*words.split(), *paths], cwd=folder, check=False).returncode != 0:
        sys.exit(f"failed: {words}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run(f"{CLANG} {PLAIN} -o level_zero.bc", HERE / "level_zero.clcpp", folder=folder)
        run("llvm-spirv-15 --spirv-max-version=1.2 level_zero.bc -o level_zero.spv", folder=folder)
        run("spirv-val --target-env opencl2.2 level_zero.spv", folder=folder)
        built = Path(folder, "level_zero.spv").read_bytes()
        if not arguments.check:
            SPIRV.write_bytes(built)
            return
        if SPIRV.read_bytes() != built:
            sys.exit(f"{SPIRV} is out of date; run {Path(__file__).name}")
        for device in DEVICES:
            run(f"ocloc compile -spirv_input -file level_zero.spv -device {device}", folder=folder)


if __name__ == "__main__":
    main()
