#!/usr/bin/env python3
"""Time an all-reduce between two processes on Open MPI and on the host backend, in turns.

Needs `mpicc` and `mpirun`, and an idle machine with two cores.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

SIZES = [8, 1 << 10, 64 << 10, 1 << 20, 8 << 20, 64 << 20]
# Ringwright's transport, and Open MPI's.
TRANSPORTS = {"auto": "vader", "tcp": "tcp"}
ENVIRONMENT = {
    **os.environ,
    "RINGWRIGHT_SOCKET_IFNAME": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_pml": "ob1",
    # Otherwise Open MPI maps its temporary buffer anew for each large call.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}


def launch(command: list[str], **variables: str) -> str:
    mpirun = ["mpirun", "--allow-run-as-root", "-np", "2", "--bind-to", "core"]
    return subprocess.check_output(
        mpirun + command, env=ENVIRONMENT | variables, text=True, timeout=300
    )


def time_both(ringwright: str, program: str, transport: str, size: int) -> tuple[float, float]:
    calls = str(max(5, min(20_000 if transport == "auto" else 5_000, (128 << 20) // size)))
    theirs = launch([program, calls, str(size)], OMPI_MCA_btl=f"self,{TRANSPORTS[transport]}")
    bench = [
        "bench",
        "all_reduce",
        "--backend",
        "host",
        "--sizes",
        str(size),
        "-n",
        calls,
        "--json",
    ]
    ours = launch([ringwright, *bench], RINGWRIGHT_TRANSPORT=transport)
    return float(theirs), json.loads(ours)["rows"][0]["time_us"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ringwright", help="the command, from a release build")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        program, source = f"{scratch}/all_reduce", Path(__file__).with_name("all_reduce.c")
        subprocess.check_call(["mpicc", "-O2", source, "-o", program])
        print("transport      bytes  Open MPI µs  Ringwright µs  ratio")
        for transport in TRANSPORTS:
            for size in SIZES:
                rounds = [
                    time_both(arguments.ringwright, program, transport, size)
                    for _ in range(arguments.rounds)
                ]
                theirs, ours = map(statistics.median, zip(*rounds))
                print(
                    f"{transport:9} {size:10} {theirs:12.2f} {ours:14.2f} {theirs / ours:6.2f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
