"""Checks an installed wheel with an empty driver cache: two processes train in each way of starting.

    python tests/pytorch/installed.py [WAY...]

It prints how long the first communicator has taken to open. Without a GPU it exits with 77.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ringwright

WAYS = ["exec", "activate()", "watch", "watch()"]


def train(way, folder):
    if way == "activate()":
        ringwright.activate(folder)
    import torch
    import torch.distributed as dist

    if way == "watch()":
        ringwright.watch(folder)
    if not torch.cuda.is_available():
        sys.exit(77)
    torch.manual_seed(0)
    model = torch.nn.Linear(512, 512, device="cuda")
    inputs = torch.randn(64, 512, device="cuda")
    values = torch.ones(1, device="cuda")
    dist.init_process_group("nccl")
    dist.barrier(dist.new_group(backend="gloo"))
    start = time.perf_counter()
    dist.all_reduce(values)
    assert values.item() == 2
    opening = time.perf_counter() - start

    model = torch.nn.parallel.DistributedDataParallel(model)
    optimiser = torch.optim.SGD(model.parameters(), lr=10)
    losses = []
    for _ in range(20):
        optimiser.zero_grad()
        loss = model(inputs).square().mean()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 10, losses
    # Each process writes its state twice a second.
    time.sleep(1)
    if dist.get_rank() == 0:
        job = ringwright.diagnose(folder)
        assert job["library"].startswith("nccl" if "watch" in way else "ringwright"), job["library"]
        assert len(job["ranks"]) == 2 and job["diagnosis"] is None, job
        print(f"ok {way} on {job['library']}: the first communicator opens in {opening:.2f} s")
    dist.barrier()
    dist.destroy_process_group()


def check(way, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job = folder / "job"
    prefix = [] if way.endswith("()") else ["ringwright", way, "--dir", job, "--"]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    shared |= {"NCCL_SOCKET_IFNAME": "lo", "CUDA_CACHE_PATH": str(folder / "cache")}
    ranks = []
    for rank in range(2):
        # Before 2.30, NCCL lets ranks share a GPU only if it takes them to be on different hosts.
        own = {"NCCL_HOSTID": f"host{rank}"} if "watch" in way else {}
        variables = os.environ | shared | own | {"RANK": str(rank)}
        command = ["timeout", "120", *prefix, sys.executable, __file__, "--rank-of", way, job]
        ranks.append(subprocess.Popen(command, env=variables))
    for status in [rank.wait() for rank in ranks]:
        if status != 0:
            sys.exit(status)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank-of"]:
        train(*sys.argv[2:])
    else:
        for way in sys.argv[1:] or WAYS:
            with tempfile.TemporaryDirectory() as scratch:
                check(way, Path(scratch))
