"""Sets the simulated Ringwright beside the simulated NCCL's ring and tree, across nodes.

    python3 benches/across_nodes.py target/release/ringwright

It prints a Markdown table of NCCL's time over Ringwright's, and then the cells below 0.9.
"""

import json
import statistics
import subprocess
import sys

PRESETS = ["dgx-h100", "aws-p5", "mi300x-node"]
COLLECTIVES = ["all_reduce", "all_gather", "all_to_all"]
NODES = [2, 4, 8, 64]
SIZES = ["64K", "256K", "1M", "4M", "16M", "64M", "256M", "1G"]


def times(collective: str, settings: list[str]) -> list[float]:
    command = [sys.argv[1], "bench", collective, "--scenario", "two-nodes", "--json"]
    command += ["--sizes", ",".join(SIZES), "--set", "workload=[]"]
    for setting in settings:
        command += ["--set", setting]
    return [row["time_us"] for row in json.loads(subprocess.check_output(command))["rows"]]


def ratios(preset: str, nodes: int, collective: str) -> list[float]:
    cluster = f"cluster={{ preset: {preset}, nodes: {nodes} }}"
    ours = times(collective, [cluster, "library=ringwright"])
    algorithms = ["Ring", "Tree"] if collective == "all_reduce" else ["Ring"]
    theirs = [
        times(collective, [cluster, "library=nccl", f"env={{ NCCL_ALGO: {algorithm} }}"])
        for algorithm in algorithms
    ]
    return [min(others) / own for own, *others in zip(ours, *theirs, strict=True)]


def main() -> None:
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    print("| Geometric mean (worst) | " + " | ".join(COLLECTIVES) + " |")
    print("|---" * (1 + len(COLLECTIVES)) + "|")
    slow = []
    for preset in PRESETS:
        cells = []
        for collective in COLLECTIVES:
            found = {
                f"{collective} of {size} on {nodes} × {preset}": ratio
                for nodes in NODES
                for size, ratio in zip(SIZES, ratios(preset, nodes, collective), strict=True)
            }
            mean = statistics.geometric_mean(found.values())
            cells.append(f"{mean:.2f} ({min(found.values()):.2f})")
            slow += [f"{name}: {ratio:.3f}" for name, ratio in found.items() if ratio < 0.9]
        print(f"| `{preset}` | " + " | ".join(cells) + " |", flush=True)
    print("", *slow, sep="\n")


if __name__ == "__main__":
    main()
