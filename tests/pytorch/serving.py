"""vLLM's own binding of NCCL. The checks are skipped where vLLM is not installed."""

import contextlib
import importlib.util
import unittest

import torch
import torch.distributed as dist
from calls import data, same, stacked


@contextlib.contextmanager
def communicator():
    if importlib.util.find_spec("vllm") is None:
        raise unittest.SkipTest("vLLM is not installed")
    from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator

    device = torch.get_default_device()
    with torch.device("cpu"):
        comm = PyNcclCommunicator(dist.new_group(backend="gloo"), device)
    assert not comm.disabled
    yield comm
    comm.destroy()


def enqueue_all(comm, own, rank, ranks):
    """Returns each output with a function that gives its right value from all ranks' inputs."""
    block, sizes = len(own) // ranks, [100 * (each + 1) for each in range(ranks)]
    start, end = sum(sizes[:rank]), sum(sizes[: rank + 1])
    total = comm.all_reduce(own)
    comm.all_gather(gathered := own.new_empty(ranks * len(own)), own)
    comm.reduce_scatter(share := own.new_empty(block), own)
    comm.all_gatherv(joined := own.new_empty(sum(sizes)), own[: sizes[rank]], sizes)
    comm.reduce_scatterv(uneven := own.new_empty(sizes[rank]), own[: sum(sizes)], sizes)
    comm.broadcast(first := own.clone(), 0)
    comm.group_start()
    comm.send(own, (rank + 1) % ranks)
    comm.recv(received := torch.empty_like(own), (rank - 1) % ranks)
    comm.group_end()
    return [
        (total, lambda inputs: inputs.sum(0)),
        (gathered, lambda inputs: inputs.flatten()),
        (share, lambda inputs: inputs.sum(0).chunk(ranks)[rank]),
        (joined, lambda inputs: torch.cat([row[:size] for row, size in zip(inputs, sizes)])),
        (uneven, lambda inputs: inputs.sum(0)[start:end]),
        (first, lambda inputs: inputs[0]),
        (received, lambda inputs: inputs[(rank - 1) % ranks]),
    ]


def check(results, inputs):
    for output, right in results:
        same(output, right(inputs))


def vllm_eagerly(rank, ranks):
    with communicator() as comm:
        for count in [1000 * ranks, 2_000_000 * ranks]:
            own = data(rank, count, torch.bfloat16)
            check(enqueue_all(comm, own, rank, ranks), stacked(ranks, count))
        window = comm.register_comm_window(own)
        comm.deregister_comm_window(window)


def vllm_in_a_graph_that_outlives_a_suspension(rank, ranks):
    count = 500_000 * ranks
    own = data(rank, count, torch.bfloat16)
    with communicator() as comm:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            results = enqueue_all(comm, own, rank, ranks)
        for replay in range(1, 4):
            own.copy_(replay * data(rank, count))
            graph.replay()
            check(results, replay * stacked(ranks, count))
            comm.suspend()
            comm.resume()
        del graph


CHECKS = [vllm_eagerly, vllm_in_a_graph_that_outlives_a_suspension]
