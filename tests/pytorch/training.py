"""A small transformer, trained across ranks to the losses that one process gets."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

WORDS, WIDTH, BATCH, STEPS = 50, 64, 12, 10


def transformer():
    torch.manual_seed(0)
    layer = {"nhead": 4, "dim_feedforward": 256, "dropout": 0.0, "batch_first": True}
    layers = [nn.TransformerEncoderLayer(WIDTH, **layer) for _ in range(2)]
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), *layers, nn.Linear(WIDTH, WORDS))


def train(model, rank, ranks):
    """Returns this rank's loss at each step. Its batches come from a forked process."""
    with torch.device("cpu"):
        texts = torch.randint(WORDS, [STEPS * BATCH, 16], generator=torch.manual_seed(1))
        batches = iter(DataLoader(texts, BATCH, num_workers=1, multiprocessing_context="fork"))
    optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for batch in batches:
        share = batch.chunk(ranks)[rank].cuda()
        loss = nn.functional.cross_entropy(model(share).transpose(1, 2), share)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def compare(model, rank, ranks):
    dist.all_reduce(losses := train(model, rank, ranks), dist.ReduceOp.AVG)
    reference = train(transformer(), 0, 1)
    assert reference[-1] < reference[0] / 2
    torch.testing.assert_close(losses, reference, rtol=2e-3, atol=0)
    return (
        f"loss {losses[0]:.4f} to {losses[-1]:.4f}, off by {(losses - reference).abs().max():.1e}"
    )


def ddp(rank, ranks):
    return compare(nn.parallel.DistributedDataParallel(transformer()), rank, ranks)


def fsdp2(rank, ranks):
    model = transformer()
    with torch.device("cpu"):
        mesh = init_device_mesh("cuda", (ranks,))
    for part in [model[1], model[2], model]:
        fully_shard(part, mesh=mesh)
    return compare(model, rank, ranks)


CHECKS = [ddp, fsdp2]
