"""Prints the median time of a step of FSDP2 in microseconds, with all ranks on the first GPU."""

import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformer import Shape, trainer

SHAPE = Shape(2048, 8, 128, 4, 5632, 32000, tokens=4096, batch=2)

if __name__ == "__main__":
    torch.cuda.set_device(0)
    dist.init_process_group("nccl")
    step = trainer(SHAPE, init_device_mesh("cuda", (dist.get_world_size(),)))
    times = []
    for _ in range(20):
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    if dist.get_rank() == 0:
        print(statistics.median(times[3:]) * 1e6)
    dist.destroy_process_group()
