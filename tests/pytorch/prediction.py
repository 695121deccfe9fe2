"""Holds the `training` step to a real FSDP2 job: its calls exactly, and its peak memory within 15%.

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
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional

HIDDEN, LAYERS, HEADS, KEY_HEADS, WIDE, WORDS = 1024, 8, 8, 2, 2816, 16384
RANKS, STEPS, BATCH, TOKENS = 2, 2, 2, 2048
HEAD = HIDDEN // HEADS


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(HIDDEN) for _ in range(2))
        widths = [HIDDEN, KEY_HEADS * HEAD, KEY_HEADS * HEAD]
        self.projections = nn.ModuleList(nn.Linear(HIDDEN, each, bias=False) for each in widths)
        self.out = nn.Linear(HIDDEN, HIDDEN, bias=False)
        self.gate, self.up = (nn.Linear(HIDDEN, WIDE, bias=False) for _ in range(2))
        self.down = nn.Linear(WIDE, HIDDEN, bias=False)

    def forward(self, x):
        normed = self.norms[0](x)
        heads = [each(normed).unflatten(2, (-1, HEAD)).transpose(1, 2) for each in self.projections]
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.norms[1](x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


def train(folder):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl")
    layers = [Layer() for _ in range(LAYERS)]
    head = [nn.RMSNorm(HIDDEN), nn.Linear(HIDDEN, WORDS, bias=False)]
    model = nn.Sequential(nn.Embedding(WORDS, HIDDEN), *layers, *head)
    mesh = init_device_mesh("cuda", (RANKS,))
    for part in [*layers, model]:
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(STEPS):
        text = torch.randint(WORDS, [BATCH, TOKENS], device="cuda")
        functional.cross_entropy(model(text).flatten(0, 1).float(), text.flatten()).backward()
        optimiser.step()
        optimiser.zero_grad()
    torch.cuda.synchronize()
    (folder / f"peak{dist.get_rank()}").write_text(str(torch.cuda.max_memory_allocated()))
    dist.destroy_process_group()


def simulate(ringwright, scenario):
    command = [ringwright, "sim", scenario, "--json"]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    calls = Counter()
    for row in report["collectives"]:
        calls[row["operation"], row["size_bytes"]] += row["calls"]
    holders = report["memory"]["holders"]
    return calls, sum(each["bytes"] for each in holders if each["kind"] == "user")


def check(ringwright, folder):
    model = {
        "hidden_size": HIDDEN,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KEY_HEADS,
        "intermediate_size": WIDE,
        "vocab_size": WORDS,
    }
    step = {"training": {"model": model, "zero": "fsdp", "seq_len": TOKENS, "micro_batch": BATCH}}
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
    assert abs(predicted_peak / peak - 1) <= 0.15


if __name__ == "__main__":
    if not torch.cuda.is_available():
        print("skipped: there is no GPU")
        sys.exit(77)
    if "LOCAL_RANK" in os.environ:
        train(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            check(sys.argv[1], Path(scratch))
