"""A DDP job in which one rank has the fault that `watching.py` names. It knows nothing of Ringwright."""

import ctypes
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

CULPRIT = 1
FAULTY_STEP = 5
HOST_SECONDS = 0.1
LEAKED_GROUPS = 32
# The selector of `ncclCommMemStats` for all of a communicator's memory.
TOTAL_BYTES = 3


def train(fault, folder):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256).cuda())
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    own_fault = fault if dist.get_rank() == CULPRIT else "none"
    for step in range(600):
        time.sleep(HOST_SECONDS * (1.3 if own_fault == "slow" and step >= FAULTY_STEP else 1))
        model(torch.randn(8, 256, device="cuda")).sum().backward()
        optimiser.step()
        torch.cuda.synchronize()
        now = own_fault if step == FAULTY_STEP else "none"
        if step == FAULTY_STEP and dist.get_rank() == CULPRIT:
            (folder / "started").write_text(f"{time.time()} {os.getpid()}")
        if now == "skip":
            time.sleep(60)
        if now in ["stop", "kill"]:
            os.kill(os.getpid(), signal.SIGSTOP if now == "stop" else signal.SIGKILL)
        metrics = torch.ones(1 << (10 if now == "count" else 20), device="cuda")
        if now == "kernel":
            torch.cuda._sleep(int(60e9))
        dist.all_reduce(metrics)
        metrics[0].item()


def nccls_own_count(group):
    nccl = ctypes.CDLL("libnccl.so.2")
    if not hasattr(nccl, "ncclCommMemStats"):
        return None
    communicator = ctypes.c_void_p(group._get_backend(torch.device("cuda"))._comm_ptr())
    count = ctypes.c_uint64()
    assert nccl.ncclCommMemStats(communicator, TOTAL_BYTES, ctypes.byref(count)) == 0
    return count.value


def leak(folder):
    on_host = dist.new_group(backend="gloo")
    values = torch.ones(1 << 20, device="cuda")
    dist.all_reduce(values)

    def free_bytes():
        torch.cuda.synchronize()
        dist.barrier(on_host)
        free = torch.cuda.mem_get_info()[0]
        dist.barrier(on_host)
        return free

    groups = []
    for _ in range(LEAKED_GROUPS):
        before = free_bytes()
        group = dist.new_group()
        dist.all_reduce(values, group=group)
        groups.append({"driver": before - free_bytes(), "nccl": nccls_own_count(group)})
    if dist.get_rank() == 0:
        (folder / "groups").write_text(json.dumps(groups))
        (folder / "started").write_text(f"{time.time()} {os.getpid()}")
    time.sleep(60)


def main():
    fault, folder = sys.argv[1], Path(sys.argv[2])
    # Before 2.30, NCCL lets ranks share a GPU only if it takes them to be on different hosts.
    if "NCCL_MULTI_RANK_GPU_ENABLE" not in os.environ:
        os.environ["NCCL_HOSTID"] = f"host{os.environ['RANK']}"
    torch.cuda.set_device(0)
    dist.init_process_group("nccl")
    if fault == "leak":
        leak(folder)
    else:
        train(fault, folder)


if __name__ == "__main__":
    main()
