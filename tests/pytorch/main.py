"""Checks that unmodified PyTorch works on the library that has been put in place of NCCL.

    ringwright exec -- torchrun --standalone --nproc-per-node 2 tests/pytorch/main.py [CHECK...]

Without a GPU the checks are reported as skipped, with exit status 77. It ends without destroying
its process group, as many programs do.
"""

import datetime
import faulthandler
import os
import sys
import time
import unittest

import calls
import measures
import pipelines
import serving
import torch
import torch.distributed as dist
import training

MODULES = [calls, training, pipelines, serving, measures]
# After a shrink the ranks would give their next groups different names.
ALL = [check for module in MODULES for check in module.CHECKS] + [
    calls.a_group_shrinks_after_an_abort
]
CHECKS = {check.__name__: check for check in ALL}
DEADLINE_SECONDS = 120


def main():
    if not torch.cuda.is_available():
        print("skipped: there is no GPU")
        sys.exit(77)
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    torch.set_default_device(device)
    dist.init_process_group("nccl", timeout=datetime.timedelta(seconds=DEADLINE_SECONDS))
    for name in sys.argv[1:] or CHECKS:
        start = time.monotonic()
        faulthandler.dump_traceback_later(DEADLINE_SECONDS, exit=True)
        try:
            verdict, remark = "ok", CHECKS[name](dist.get_rank(), dist.get_world_size())
        except unittest.SkipTest as reason:
            verdict, remark = "skipped", reason
        dist.barrier()
        if dist.get_rank() == 0:
            print(f"{verdict} {name} ({time.monotonic() - start:.1f} s) {remark or ''}", flush=True)


if __name__ == "__main__":
    main()
