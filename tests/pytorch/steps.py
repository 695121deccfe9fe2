"""Trains decoders of random shapes on one GPU, and writes each one's step time and peak memory.

    python tests/pytorch/steps.py SEED COUNT > steps.jsonl

Each line has the scenario's `training` step that describes the run. Without a GPU it exits with 77.
"""

import gc
import json
import random
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformer import Shape, trainer

# A rough bound that keeps a shape within an 80 GB card.
MOST_BYTES = 60e9


def random_shape(choose):
    while True:
        hidden = choose([1024, 1536, 2048, 3072, 4096, 5120, 8192])
        head = choose([64, 128, 128])
        is_gated = choose([True, True, False])
        tokens = choose([512, 1024, 2048, 4096, 8192, 16384, 32768])
        shape = Shape(
            hidden=hidden,
            layers=choose([2, 4, 6, 8, 12, 16, 24]),
            head=head,
            key_heads=hidden // head // choose([1, 2, 4]),
            wide=int(hidden * choose([2.75, 3.5]) if is_gated else 4 * hidden),
            words=choose([32000, 50304, 128256]),
            tokens=tokens,
            batch=max(1, choose([4096, 8192, 16384, 32768]) // tokens),
            is_gated=is_gated,
            recompute=choose(["none", "none", "full", "by-operation"]),
            micro_batches=choose([1, 1, 2]),
        )
        parameters = shape.layers * 14 * hidden**2 + 2 * shape.words * hidden
        per_token = shape.layers * 44 * hidden + 12 * shape.words
        if 18 * parameters + shape.batch * tokens * per_token < MOST_BYTES:
            return shape


def measure(shape, mesh):
    step = trainer(shape, mesh)
    step()
    torch.cuda.reset_peak_memory_stats()
    times = []
    while len(times) < 4 or sum(times) < 1.2:
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return {
        "training": shape.training(),
        "step_time_us": round(statistics.median(times[1:]) * 1e6),
        "allocated_bytes": torch.cuda.max_memory_allocated(),
        "reserved_bytes": torch.cuda.max_memory_reserved(),
    }


def main():
    if not torch.cuda.is_available():
        print("skipped: there is no GPU", file=sys.stderr)
        sys.exit(77)
    seed, count = map(int, sys.argv[1:])
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh("cuda", (1,))
    choose = random.Random(seed).choice
    for _ in range(count):
        print(json.dumps(measure(random_shape(choose), mesh)), flush=True)
        gc.collect()
        torch.cuda.empty_cache()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
