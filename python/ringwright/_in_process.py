"""What `ringwright exec` and `ringwright watch` do, from inside a program."""

from __future__ import annotations

import atexit
import ctypes
import json
import os
import re
import shutil
import sys
from pathlib import Path

from ._command import Error, run

VENDORS_LIBRARY = re.compile(r"/.*/lib[nr]ccl\.so[.\d]*$", re.MULTILINE)
PLUGIN = "libringwright-profiler.so"


def remove(folders: list[str], owner: int) -> None:
    # A forked child must leave its parent's folders alone.
    if os.getpid() == owner:
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)


def set_variables(flags: list[str], folder: str | os.PathLike[str] | None) -> str:
    """Sets them for this process and its children, and returns the library's path."""
    stated = [] if folder is None else [f"--dir={os.fspath(folder)}"]
    answer = json.loads(run([*flags, *stated, f"--for-process={os.getpid()}"]))
    atexit.register(remove, answer["temporary"], os.getpid())
    os.environ.update(answer["variables"])
    return str(answer["library"])


def is_active() -> bool:
    """Whether the process takes NCCL's functions from Ringwright."""
    return hasattr(ctypes.CDLL(None), "ringwright_stands_in")


def is_watched() -> bool:
    return os.environ.get("NCCL_PROFILER_PLUGIN", "").endswith(PLUGIN)


def activate(dir: str | os.PathLike[str] | None = None) -> None:
    """Puts Ringwright in NCCL's or RCCL's place. Call it before `import torch`.

    With `dir`, each process keeps its state in that folder, for `ringwright top DIR`.
    """
    if is_active():
        return
    if is_watched():
        raise Error("this process is watched on its own NCCL, and so cannot also replace it")
    loaded = VENDORS_LIBRARY.search(os.fsdecode(Path("/proc/self/maps").read_bytes()))
    if loaded:
        raise Error(
            f"it is too late to replace {loaded[0]}, which is loaded already. Call activate() before"
            " `import torch`, or start the program with `ringwright exec`"
        )
    ctypes.CDLL(set_variables(["exec"], dir), mode=ctypes.RTLD_GLOBAL)


def watch(dir: str | os.PathLike[str] | None = None, *, graphs: bool = False) -> None:
    """Lets `ringwright top` see this program on its own NCCL or RCCL. Call it before any group is made.

    NCCL's memory is shown only for processes that start afterwards. `dir` and `graphs` are the flags
    of `ringwright watch`.
    """
    if is_watched():
        return
    if is_active():
        raise Error("this process runs on Ringwright, which `ringwright top` sees without watch()")
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        raise Error(
            "it is too late to watch, since a process group exists. Call watch() before"
            " `init_process_group`, or start the program with `ringwright watch`"
        )
    set_variables(["watch", *(["--graphs"] if graphs else [])], dir)
