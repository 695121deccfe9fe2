"""Figures to set beside NCCL's, for which the same command runs without `ringwright exec`."""

import statistics
import time

import torch
import torch.distributed as dist

MIB = 1 << 20


def settle():
    dist.barrier()
    torch.cuda.synchronize()


def all_reduce_times(rank, ranks):
    figures = []
    for size, calls in [(1024, 50), (256 * MIB, 10)]:
        buffer, times = torch.zeros(size // 4), []
        for _ in range(5):
            settle()
            start = time.perf_counter()
            for _ in range(calls):
                dist.all_reduce(buffer)
            torch.cuda.synchronize()
            times.append((time.perf_counter() - start) / calls)
        figures.append(f"{size} B: {1e6 * statistics.median(times):.0f} µs")
    return ", ".join(figures)


def memory_of_64_dropped_groups(rank, ranks):
    buffer = torch.zeros(MIB)
    settle()
    before = torch.cuda.mem_get_info()[0]
    for _ in range(64):
        group = dist.new_group([0, 1])
        if rank < 2:
            dist.all_reduce(buffer, group=group)
    settle()
    members_here = 2 if torch.cuda.device_count() == 1 else 1
    return f"{(before - torch.cuda.mem_get_info()[0]) / members_here / MIB:.0f} MiB a rank"


CHECKS = [all_reduce_times, memory_of_64_dropped_groups]
