"""Measures what `watch` costs a job on NCCL itself, with two ranks on one GPU.

    python3 benches/watching_nccl.py target/release/ringwright path/to/libnccl.so.2

The library must be of version 2.30 or later. Runs with and without `watch` take turns, and it prints
the median of each side.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

STEPS = Path(__file__).parents[1] / "tests/pytorch/timed_steps.py"
Figures = dict[str, float]


def output(command: list[str], variables: dict[str, str]) -> bytes:
    shared = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_MULTI_RANK_GPU_ENABLE": "1"}
    return subprocess.check_output(command, env=os.environ | shared | variables, timeout=120)


def calls(prefix: list[str], ringwright: str, library: str) -> Figures:
    """The ranks are threads here, since processes that share a GPU wait for its time slices."""
    flags = ["--backend", "cuda", "--ranks", "2", "--sizes", "1K,64K,4M", "--against", library]
    rows = json.loads(output([*prefix, ringwright, "bench", "all_reduce", *flags, "--json"], {}))
    return {
        f"all-reduce of {row['size_bytes']} bytes, {mode}": row["other"][f"{mode}_us"]
        for row in rows["rows"]
        for mode in ["eager", "graph"]
    }


def training(prefix: list[str], ringwright: str, library: str) -> Figures:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    command = [*prefix, *launcher, "--nproc-per-node=2", str(STEPS)]
    return {"a step of FSDP2": float(output(command, {"LD_PRELOAD": library}))}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("ringwright")
    parser.add_argument("library")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["calls", "training"])
    arguments = parser.parse_args()
    sides = [[], [arguments.ringwright, "watch", "--"]]
    measures: list[Callable[[list[str], str, str], Figures]] = [calls, training]
    print("| What | Alone, µs | Watched, µs | Difference |\n|---|---|---|---|")
    for measure in measures:
        if arguments.only not in [None, measure.__name__]:
            continue
        times: dict[str, list[list[float]]] = defaultdict(lambda: [[], []])
        for _ in range(arguments.rounds):
            for side, prefix in enumerate(sides):
                for name, time in measure(prefix, arguments.ringwright, arguments.library).items():
                    times[name][side].append(time)
        for name, both in times.items():
            alone, watched = map(statistics.median, both)
            difference = f"{watched - alone:+.1f} µs, {watched / alone - 1:+.1%}"
            print(f"| {name} | {alone:.1f} | {watched:.1f} | {difference} |", flush=True)


if __name__ == "__main__":
    main()
