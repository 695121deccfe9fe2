"""Checks that `top` names the faulty rank of a PyTorch job on NCCL itself, with ranks on one GPU.

    python tests/pytorch/watching.py RINGWRIGHT [--nccl LIBRARY] [--keep DIR] [FAULT...]

The job uses PyTorch's own NCCL, or a LIBRARY of version 2.30 or later. Without a GPU it exits with 77.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

JOB = Path(__file__).with_name("faulty_job.py")
CULPRIT = 1
MOST_SECONDS = 5
KINDS = {"skip": "absent", "count": "other_call", "kernel": "gpu", "stop": "silent", "kill": "died"}


class Job:
    def __init__(self, options, fault, folder):
        self.ringwright = options.ringwright
        self.folder = folder
        variables = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_MIN_CTAS": "8", "NCCL_MAX_CTAS": "8"}
        if options.nccl:
            variables |= {"LD_PRELOAD": options.nccl, "NCCL_MULTI_RANK_GPU_ENABLE": "1"}
        self.ras = f"127.0.0.1:{free_port()}"
        variables["NCCL_RAS_ADDR"] = self.ras
        launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
        launcher += [f"--master-port={free_port()}", f"--nproc-per-node={2 + (fault != 'leak')}"]
        watch = [self.ringwright, "watch", "--dir", folder / "job", "--"]
        with open(folder / "log", "w") as log:
            self.process = psutil.Popen(
                [*watch, *launcher, JOB, fault, folder],
                env=os.environ | variables,
                stdout=log,
                stderr=log,
            )

    def wait_for_fault(self):
        deadline = time.time() + 120
        started = self.folder / "started"
        while not (started.exists() and started.read_text()):
            is_running = self.process.poll() is None
            assert is_running and time.time() < deadline, (self.folder / "log").read_text()[-2000:]
            time.sleep(0.05)
        at, pid = started.read_text().split()
        self.fault_at, self.pid = float(at), int(pid)

    def top(self, *source):
        command = [self.ringwright, "top", *(source or [self.folder / "job"]), "--json"]
        run = subprocess.run(command, capture_output=True, check=False, timeout=30)
        assert run.stdout, run.stderr
        (self.folder / ("ras.json" if source else "top.json")).write_bytes(run.stdout)
        return json.loads(run.stdout)

    def first(self, is_wanted, seconds):
        """The first such snapshot or None, and how long after the fault it came."""
        while time.time() < self.fault_at + seconds:
            if is_wanted(top := self.top()):
                return top, time.time() - self.fault_at
            time.sleep(0.2)
        return None, seconds

    def end(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*self.process.children(recursive=True), self.process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGKILL)
        self.process.wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def check_hang(job, fault):
    top, seconds = job.first(lambda top: top["diagnosis"], MOST_SECONDS)
    assert top, "there is no diagnosis"
    diagnosis = top["diagnosis"]
    found = [diagnosis["kind"], diagnosis["ranks"], diagnosis["pid"]]
    assert found == [KINDS[fault], [CULPRIT], job.pid], diagnosis
    if fault == "skip":
        by_ras = job.top("--ras", job.ras)["diagnosis"]
        assert by_ras and by_ras["ranks"] == [CULPRIT], f"RAS gives {by_ras}"
    return f"after {seconds:.1f} s at {diagnosis['call_site']}: {diagnosis['cause']}"


def check_slow(job, _):
    top, seconds = job.first(lambda top: top["stragglers"] or top["diagnosis"], MOST_SECONDS)
    assert top, "there is no straggler"
    assert not top["diagnosis"], top["diagnosis"]
    assert [each["rank"] for each in top["stragglers"]] == [CULPRIT], top["stragglers"]
    return f"after {seconds:.1f} s: {top['stragglers']}"


def check_healthy(job, _):
    top, _ = job.first(lambda top: top["stragglers"] or top["diagnosis"], 2 * MOST_SECONDS)
    assert not top, (top["stragglers"], top["diagnosis"])
    assert not job.top("--ras", job.ras)["diagnosis"]
    return "nothing is raised"


def check_leak(job, _):
    time.sleep(1.5)
    top = job.top()
    ledgers = [top["ledgers"][device["ledger"]] for device in top["devices"]]
    entries = [each for ledger in ledgers for each in ledger if not each["on_host"]]
    lines = JOB.read_text().splitlines()
    leaked = {each["origin"] for each in entries if each["is_leaked"]}
    assert len(leaked) == 1, leaked
    origin = leaked.pop()
    # PyTorch makes a group's communicator at its first call.
    assert "group=group" in lines[int(origin.rpartition(":")[2]) - 1], origin
    held = {}
    for each in entries:
        if each["origin"] == origin:
            held[each["number"]] = held.get(each["number"], 0) + each["bytes"]
    groups = json.loads((job.folder / "groups").read_text())
    assert len(held) == 2 * len(groups), held
    # The ranks share a ledger, in which the second one's communicators follow the first one's.
    sizes = list(held.values())
    pairs = [first + second for first, second in zip(sizes, sizes[len(groups) :])]
    errors = {"driver": [], "nccl": []}
    for both_ranks, group in zip(pairs, groups):
        errors["driver"].append(abs(both_ranks / group["driver"] - 1))
        errors["nccl"].append(abs(both_ranks / 2 / group["nccl"] - 1) if group["nccl"] else 0)
    worst = {name: round(max(each), 3) for name, each in errors.items()}
    figures = f"{both_ranks} bytes on two ranks for {group}; worst errors {worst}"
    assert max(worst.values()) <= 0.05, figures
    return f"at {origin}: {figures}"


# Jobs that hang can share the GPU. The others measure time or free memory.
ALONE = {"slow": check_slow, "none": check_healthy, "leak": check_leak}


def passes(options, fault):
    with tempfile.TemporaryDirectory() as scratch:
        job = Job(options, fault, Path(scratch))
        try:
            job.wait_for_fault()
            print(f"ok {fault} {ALONE.get(fault, check_hang)(job, fault)}", flush=True)
            return True
        except AssertionError as error:
            print(f"FAILED {fault}: {error}", flush=True)
            return False
        finally:
            job.end()
            if options.keep:
                kept = shutil.ignore_patterns("*.so")
                shutil.copytree(scratch, options.keep / fault, ignore=kept)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("ringwright")
    parser.add_argument("--nccl")
    parser.add_argument("--keep", type=Path)
    parser.add_argument("faults", nargs="*", default=[*KINDS, *ALONE])
    options = parser.parse_intermixed_args()
    if not shutil.which("nvidia-smi"):
        print("skipped: there is no GPU")
        sys.exit(77)
    with ThreadPoolExecutor(len(KINDS)) as pool:
        hangs = [fault for fault in options.faults if fault in KINDS]
        results = list(pool.map(lambda fault: passes(options, fault), hangs))
    results += [passes(options, fault) for fault in options.faults if fault in ALONE]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
