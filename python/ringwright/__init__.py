"""Simulate a GPU cluster, find the rank at fault, and run collectives in NCCL's place."""

from ._command import Error, version
from ._in_process import activate, watch
from ._queries import compare, diagnose, plan, simulate, sweep
from ._reports import Report, Rows

__all__ = [
    "Error",
    "Report",
    "Rows",
    "activate",
    "compare",
    "diagnose",
    "plan",
    "simulate",
    "sweep",
    "version",
    "watch",
]
