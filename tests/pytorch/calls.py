"""Each call of `torch.distributed`, against results that every rank works out for itself."""

import contextlib
import ctypes
import json
import os
import pathlib
import tempfile
import time

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

TYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.uint8]


def data(rank, count=1000, dtype=torch.float32):
    """Small whole numbers, whose sums and products are exact in every type."""
    return ((torch.arange(count) + rank) % 3 + 1).to(dtype)


def stacked(ranks, *arguments):
    return torch.stack([data(rank, *arguments) for rank in range(ranks)])


def same(actual, expected):
    assert torch.equal(actual, expected.to(actual.dtype)), f"{actual} is not {expected}"


def the_library_is_ringwright(rank, ranks):
    # PyTorch's imports resolve in the global scope too.
    describe = ctypes.CDLL(None).ncclGetErrorString
    describe.restype = ctypes.c_char_p
    assert b"Ringwright" in describe(3)


def reductions(rank, ranks):
    folds = {
        ReduceOp.SUM: torch.sum,
        ReduceOp.PRODUCT: torch.prod,
        ReduceOp.MIN: torch.amin,
        ReduceOp.MAX: torch.amax,
    }
    for dtype in TYPES:
        for op, fold in folds.items():
            dist.all_reduce(own := data(rank, 1001, dtype), op)
            same(own, fold(stacked(ranks, 1001, dtype).double(), 0))
    for count in [0, 1, 300_001, 20_000_000]:
        dist.all_reduce(own := data(rank, count), async_op=True).wait()
        same(own, stacked(ranks, count).sum(0))
    total = stacked(ranks).sum(0)
    dist.all_reduce(own := data(rank), ReduceOp.AVG)
    torch.testing.assert_close(own, total / ranks)
    for factor in [0.5, torch.tensor([0.5])]:
        dist.all_reduce(own := data(rank), dist._make_nccl_premul_sum(factor))
        same(own, total / 2)
    dist.reduce(own := data(rank), dst=1)
    same(own, total if rank == 1 else data(rank))
    blocks = stacked(ranks, ranks * 1000).sum(0).chunk(ranks)
    dist.reduce_scatter_tensor(block := torch.empty(1000), data(rank, ranks * 1000))
    same(block, blocks[rank])
    dist.reduce_scatter(block.zero_(), list(data(rank, ranks * 1000).chunk(ranks)))
    same(block, blocks[rank])


def movements(rank, ranks):
    everyone = stacked(ranks)
    dist.broadcast(own := data(rank), src=1)
    same(own, data(1))
    dist.all_gather_into_tensor(gathered := torch.empty(ranks, 1000), data(rank)[None])
    same(gathered, everyone)
    dist.all_gather(list(gathered.zero_()), data(rank))
    same(gathered, everyone)
    gathered.zero_()
    dist.gather(data(rank), list(gathered) if rank == 1 else None, dst=1)
    same(gathered, everyone * (rank == 1))
    dist.scatter(own, list(everyone) if rank == 1 else None, src=1)
    same(own, data(rank))
    addressed = data(rank) + 10 * torch.arange(ranks)[:, None]
    dist.all_to_all_single(gathered.zero_(), addressed)
    same(gathered, everyone + 10 * rank)
    dist.all_to_all(list(gathered.zero_()), list(addressed))
    same(gathered, everyone + 10 * rank)
    sent, received = list(range(ranks)), [rank] * ranks
    uneven = torch.empty(sum(received))
    dist.all_to_all_single(uneven, torch.full([sum(sent)], float(rank)), received, sent)
    same(uneven, torch.arange(ranks).repeat_interleave(rank))
    with torch.device("cpu"):
        dist.all_gather_object(names := [None] * ranks, f"rank {rank}")
    assert names == [f"rank {each}" for each in range(ranks)]


def sends_and_receives(rank, ranks):
    right, left = (rank + 1) % ranks, (rank - 1) % ranks
    for count in [1, 5_000_000]:
        send = dist.P2POp(dist.isend, data(rank, count), right)
        receive = dist.P2POp(dist.irecv, received := torch.empty(count), left)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()
        same(received, data(left, count))
    if rank == 0:
        dist.send(data(7), dst=1)
    elif rank == 1:
        dist.recv(received := torch.empty(1000), src=0)
        same(received, data(7))


def groups(rank, ranks):
    halves = [dist.new_group(list(range(first, ranks, 2))) for first in range(2)]
    dist.all_reduce(own := data(rank), group=halves[rank % 2])
    same(own, stacked(ranks)[rank % 2 :: 2].sum(0))
    dist.destroy_process_group(halves[rank % 2])


def a_group_shrinks_after_an_abort(rank, ranks):
    # PyTorch gives a shrunk group a GPU only if its parent names one.
    group = dist.new_group(device_id=torch.get_default_device())
    dist.all_reduce(own := data(rank), group=group)
    same(own, stacked(ranks).sum(0))
    dist.barrier()
    if rank < ranks - 1:
        rest = dist.shrink_group([ranks - 1], group, dist.distributed_c10d.SHRINK_ABORT)
        dist.all_reduce(own := data(rank), group=rest)
        same(own, stacked(ranks - 1).sum(0))


def graph_replays_with_a_late_rank(rank, ranks):
    inputs = [torch.zeros(count) for count in [256, 1_000_000]]
    dist.all_reduce(inputs[0])
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        outputs = [2 * each for each in inputs]
        for each in outputs:
            dist.all_reduce(each)
    for replay in range(100):
        for each in inputs:
            each.fill_(replay + rank)
        time.sleep(0.005 * (rank == replay % ranks))
        graph.replay()
        for each in outputs:
            same(each, torch.full_like(each, 2 * sum(range(replay, replay + ranks))))


def a_factor_in_a_tensor_is_read_at_each_replay(rank, ranks):
    for dtype in [torch.float32, torch.float16, torch.float64]:
        factor = torch.ones(1, dtype=dtype)
        op = dist._make_nccl_premul_sum(factor)
        inputs = [data(rank, count, dtype) for count in [100, 1_000_000]]
        dist.all_reduce(inputs[0].clone(), op)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            outputs = [each.clone() for each in inputs]
            for each in outputs:
                dist.all_reduce(each, op)
        for value in [0.5, 3.0]:
            factor.fill_(value * (rank + 1))
            graph.replay()
            weights = value * torch.arange(1, ranks + 1)[:, None]
            for each in outputs:
                same(each, (stacked(ranks, len(each)) * weights).sum(0))


def kernels_keep_to_max_ctas(rank, ranks):
    options = dist.ProcessGroupNCCL.Options()
    options.config.max_ctas = 3
    groups = {"limited": dist.new_group(pg_options=options), "usual": dist.group.WORLD}
    blocks = {}
    for name, group in groups.items():
        dist.all_reduce(own := data(rank, 10_000_000), group=group)
        with torch.profiler.profile() as profile:
            dist.all_reduce(own, group=group)
            torch.cuda.synchronize()
        with tempfile.TemporaryDirectory() as folder:
            profile.export_chrome_trace(path := f"{folder}/trace.json")
            events = json.loads(pathlib.Path(path).read_text())["traceEvents"]
        blocks[name] = max(
            each["args"]["grid"][0] for each in events if each.get("cat") == "kernel"
        )
        same(own, stacked(ranks, len(own)).sum(0) * ranks)
    assert blocks["limited"] <= 3 < blocks["usual"], blocks
    return f"blocks: {blocks}"


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_byte * 128)]


@contextlib.contextmanager
def summing_through_ctypes(rank, ranks):
    """Gives a function that sums a tensor on the current stream, on a communicator of its own."""
    library, unique = ctypes.CDLL(os.environ["VLLM_NCCL_SO_PATH"]), UniqueId()
    assert rank > 0 or library.ncclGetUniqueId(ctypes.byref(unique)) == 0
    dist.broadcast(shared := torch.tensor(list(unique.bytes)), src=0)
    unique.bytes[:], comm = shared.tolist(), ctypes.c_void_p()
    assert library.ncclCommInitRank(ctypes.byref(comm), ranks, unique, rank) == 0

    def all_reduce(own):
        buffer, count = ctypes.c_void_p(own.data_ptr()), ctypes.c_size_t(len(own))
        float32, add, stream = 7, 0, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        assert library.ncclAllReduce(buffer, buffer, count, float32, add, comm, stream) == 0

    yield all_reduce
    assert library.ncclCommDestroy(comm) == 0


def through_ctypes_as_vllm_does(rank, ranks):
    with summing_through_ctypes(rank, ranks) as all_reduce:
        all_reduce(own := data(rank))
        same(own, stacked(ranks).sum(0))


def calls_keep_their_order_across_streams(rank, ranks):
    own, late, prompt = data(rank), torch.cuda.Stream(), torch.cuda.Stream()
    with summing_through_ctypes(rank, ranks) as all_reduce:
        torch.cuda.synchronize()
        with torch.cuda.stream(late):
            all_reduce(own)
            torch.cuda._sleep(100_000_000)
            all_reduce(own)
        with torch.cuda.stream(prompt):
            all_reduce(own)
            same(own, stacked(ranks).sum(0) * ranks**2)


CHECKS = [
    the_library_is_ringwright,
    reductions,
    movements,
    sends_and_receives,
    groups,
    graph_replays_with_a_late_rank,
    a_factor_in_a_tensor_is_read_at_each_replay,
    kernels_keep_to_max_ctas,
    through_ctypes_as_vllm_does,
    calls_keep_their_order_across_streams,
]
