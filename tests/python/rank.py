"""One of two ranks that add their numbers through NCCL's interface: `rank.py RANK ID_FILE`."""

import ctypes
import sys
import time
from pathlib import Path

import ringwright

FLOAT = 7
SUM = 0


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 128)]


ringwright.activate()
ringwright.activate()
nccl = ctypes.CDLL(None)
rank = int(sys.argv[1])
path = Path(sys.argv[2])
if rank == 0:
    made = UniqueId()
    assert nccl.ncclGetUniqueId(ctypes.byref(made)) == 0
    path.with_suffix(".new").write_bytes(bytes(made))
    path.with_suffix(".new").rename(path)
while not path.exists():
    time.sleep(0.01)

communicator = ctypes.c_void_p()
unique_id = UniqueId.from_buffer_copy(path.read_bytes())
assert nccl.ncclCommInitRank(ctypes.byref(communicator), 2, unique_id, rank) == 0
value = ctypes.c_float(rank + 1)
buffer = ctypes.byref(value)
assert nccl.ncclAllReduce(buffer, buffer, ctypes.c_size_t(1), FLOAT, SUM, communicator, None) == 0
assert nccl.ncclCommDestroy(communicator) == 0
print(value.value)
