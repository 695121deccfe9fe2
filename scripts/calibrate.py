"""Measures this machine's GPU, and prints a catalogue file with the rates that its kernels reach.

    python3 scripts/calibrate.py --like h200 --peak-tflops 989 > my-gpu.yaml

It needs PyTorch, and takes about a minute. The file describes a GPU called `measured`, which is the
catalogue's `--like` in everything else. `docs/hardware.md` explains the fields.
"""

import argparse
import csv
import functools
import os
import statistics
import time
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch.nn import functional

Work = Callable[[], object]
# Each kernel runs this long without a pause, so that the clock is the one that the power limit allows.
SECONDS = 0.08
LARGE_MATMULS = [(8192, 8192, 8192), (16384, 14336, 4096), (16384, 4096, 14336)]
WEIGHTS = [(1024, 1024), (4096, 1024), (1024, 4096), (4096, 4096), (14336, 4096), (3584, 8192)]
LONG_SEQUENCE = 16384
# As many as NCCL uses within a node when the switch reduces.
COLLECTIVE_BLOCKS = 16


def random(*shape: int) -> torch.Tensor:
    """Zeros would draw less power, and so run faster than real data."""
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def elapsed(work: Work, times: int) -> float:
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(times):
        work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / times


def seconds(work: Work, duration: float = SECONDS) -> float:
    work()
    times = max(2, int(duration / elapsed(work, 2)))
    return elapsed(work, times)


def replayed(works: list[Work], duration: float = SECONDS) -> float:
    """The mean time of the kernels, without the host's time to launch them."""
    works[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for work in works:
            work()
    return seconds(graph.replay, duration) / len(works)


def matmul(rows: int, columns: int, depth: int, precision: str, duration: float = SECONDS) -> float:
    # A model's weights do not stay in the cache from one use to the next.
    copies = min(32, 1 + (1 << 27) // (columns * depth))
    weights = [random(columns, depth) for _ in range(copies)]
    tokens = random(rows, depth)
    if precision == "bf16":
        linear = functools.partial(functional.linear, tokens)
        return replayed([functools.partial(linear, each) for each in weights], duration)
    one = torch.ones((), device="cuda")
    scaled = functools.partial(
        torch._scaled_mm,
        tokens.to(torch.float8_e4m3fn),
        scale_a=one,
        scale_b=one,
        out_dtype=torch.bfloat16,
    )
    narrow = [each.to(torch.float8_e4m3fn).T for each in weights]
    return replayed([functools.partial(scaled, each) for each in narrow], duration)


def matmul_rate(precision: str) -> float:
    rates = [2 * m * n * k / matmul(m, n, k, precision, 1.0) for m, n, k in LARGE_MATMULS]
    return statistics.mean(rates)


def attention(sequence: int, head: int, duration: float = SECONDS) -> tuple[float, float]:
    """The times of both passes of causal attention over 32,768 tokens that are 4,096 wide."""
    shape = (32768 // sequence, sequence, 4096 // head, head)
    inputs = [random(*shape).transpose(1, 2).requires_grad_() for _ in range(3)]
    forward = functools.partial(functional.scaled_dot_product_attention, *inputs, is_causal=True)
    output = forward()
    gradient = torch.randn_like(output)
    backward = functools.partial(torch.autograd.grad, output, inputs, gradient, retain_graph=True)
    return seconds(forward, duration), seconds(backward, duration)


def streaming_rate() -> float:
    first = random(1 << 28)
    second = random(1 << 28)
    return float(3 * first.nbytes / seconds(lambda: first * second))


def kernel_time() -> float:
    """Of the small kernels that lie between a decoding step's matmuls."""
    tokens = random(8, 4096)
    weight = random(4096)
    works: list[Work] = [
        lambda: functional.rms_norm(tokens, [4096], weight),
        lambda: tokens * tokens,
    ]
    return replayed(works * 100)


def copy_slowly(source: tl.tensor, target: tl.tensor, steps: int, width: tl.constexpr) -> None:
    offsets = tl.program_id(0) * steps * width + tl.arange(0, width)
    for step in range(steps):
        tl.store(target + offsets + step * width, tl.load(source + offsets + step * width))


def overlap_slowdown() -> float:
    """The time that matmuls lose, for each second in which a few blocks copy beside them."""
    width = 1 << 14
    source = random(1 << 29)
    target = torch.empty_like(source)
    steps = source.numel() // width // COLLECTIVE_BLOCKS
    tokens = random(8192, 4096)
    weight = random(8192, 4096)
    side = torch.cuda.Stream(priority=-1)
    kernel = triton.jit(copy_slowly)

    def copy() -> None:
        kernel[(COLLECTIVE_BLOCKS,)](source, target, steps, width, num_warps=16)

    def multiply() -> None:
        for _ in range(10):
            functional.linear(tokens, weight)

    def both() -> None:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            copy()
        multiply()
        torch.cuda.current_stream().wait_stream(side)

    return max(0.0, seconds(both, 1.0) - seconds(multiply, 1.0)) / seconds(copy)


def write_points(path: str, precisions: list[str]) -> None:
    with open(path, "w", newline="") as file:
        points = csv.writer(file, lineterminator="\n")
        points.writerow(["kernel", "rows", "columns", "depth", "time_us"])
        for precision in precisions:
            for columns, depth in WEIGHTS:
                for rows in [16, 128, 512, 2048, 8192]:
                    taken = matmul(rows, columns, depth, precision)
                    points.writerow([precision, rows, columns, depth, f"{taken * 1e6:.1f}"])
        for head in [64, 128]:
            for sequence in [512, 1024, 2048, 4096, 8192, 32768]:
                passes = zip(["attention", "attention backward"], attention(sequence, head))
                for name, taken in passes:
                    points.writerow([name, 32768, sequence, head, f"{taken * 1e6:.1f}"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--like", required=True, help="this GPU's name in `ringwright list`")
    parser.add_argument("--peak-tflops", required=True, type=float, help="for dense bf16")
    parser.add_argument(
        "--points", default=os.devnull, help="a CSV file for kernels of many shapes"
    )
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    has_fp8 = torch.cuda.get_device_capability() >= (8, 9)
    precisions = ["bf16", "fp8"] if has_fp8 else ["bf16"]
    # The first seconds are faster than the rest.
    matmul(*LARGE_MATMULS[0], "bf16", 3.0)
    attention_flops = 2 * 32768 * LONG_SEQUENCE * 4096
    forward, backward = attention(LONG_SEQUENCE, 128, 1.0)
    peak = arguments.peak_tflops * 1e12
    wide_rate = matmul_rate("bf16")
    ratios = {
        "matmul_efficiency": wide_rate / peak,
        "fp8_speedup": matmul_rate("fp8") / wide_rate if has_fp8 else 0,
        "attention_efficiency": attention_flops / forward / peak,
        "attention_backward_efficiency": 2.5 * attention_flops / backward / peak,
        "streaming_efficiency": 1,
    }
    print("gpus:\n  measured:")
    print(f"    like: {arguments.like!r}")
    print(f"    source: measured with PyTorch {torch.__version__} on {time.strftime('%F')}")
    print(f"    flops: {arguments.peak_tflops:g} TFLOPS")
    for name, ratio in ratios.items():
        print(f"    {name}: {ratio:.3g}")
    print(f"    memory_rate: {streaming_rate() / 1e9:.0f}GB/s")
    print(f"    kernel_time: {kernel_time() * 1e6:.1f}us")
    print(f"    overlap_slowdown: {min(1.0, overlap_slowdown()):.2f}", flush=True)
    if arguments.points != os.devnull:
        write_points(arguments.points, precisions)


if __name__ == "__main__":
    main()
