"""Holds the `training` step to a real FSDP2 job: its calls exactly, and its peak memory within 3%.

    python tests/pytorch/prediction.py RINGWRIGHT

Without a GPU the check is reported as skipped, with exit status 77.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformer import Shape, trainer

SHAPE = Shape(
    hidden=1024, layers=8, head=128, key_heads=2, wide=2816, words=16384, tokens=2048, batch=2
)
RANKS, STEPS = 2, 2


def train(folder):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl")
    step = trainer(SHAPE, init_device_mesh("cuda", (RANKS,)))
    for _ in range(STEPS):
        step()
    torch.cuda.synchronize()
    (folder / f"peak{dist.get_rank()}").write_text(str(torch.cuda.max_memory_allocated()))
    dist.destroy_process_group()


def simulate(ringwright, scenario):
    command = [ringwright, "sim", scenario, "--json"]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    calls = Counter()
    # The model leaves out the few bytes of the gradients' norm.
    for row in report["collectives"]:
        if row["size_bytes"] > 1024:
            calls[row["operation"], row["size_bytes"]] += row["calls"]
    return calls, report.get("training", {}).get("allocated_bytes")


def check(ringwright, folder):
    step = {"training": SHAPE.training(RANKS)}
    scenario = {
        "cluster": {"gpu": "h100-sxm", "gpus_per_node": RANKS},
        "workload": [{"repeat": {"times": STEPS, "steps": [step]}}],
    }
    (folder / "predicted.yaml").write_text(json.dumps(scenario))
    predicted_calls, predicted_peak = simulate(ringwright, folder / "predicted.yaml")

    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
    emit = [ringwright, "exec", "--emit-scenario", folder / "real.yaml", "--"]
    subprocess.run([*emit, *launcher, __file__, folder], check=True, timeout=300)
    calls, _ = simulate(ringwright, folder / "real.yaml")
    peak = int((folder / "peak0").read_text())
    print(f"calls {dict(calls)}; peak {peak >> 20} MiB, predicted {predicted_peak >> 20} MiB")
    assert calls == predicted_calls, predicted_calls
    assert abs(predicted_peak / peak - 1) <= 0.03


if __name__ == "__main__":
    if not torch.cuda.is_available():
        print("skipped: there is no GPU")
        sys.exit(77)
    if "LOCAL_RANK" in os.environ:
        train(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            check(sys.argv[1], Path(scratch))
