"""Pipeline schedules, trained to the losses that one process gets."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

WIDTH, BATCH, MICROBATCHES, STEPS = 256, 64, 8, 10


def layers(count):
    torch.manual_seed(0)
    return [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(count)]


def batches():
    torch.manual_seed(1)
    inputs = torch.randn(BATCH, WIDTH)
    return [(inputs, inputs.roll(1, 1).tanh())] * STEPS


def train(parts, step):
    optimiser = torch.optim.SGD(nn.ModuleList(parts).parameters(), lr=20)
    losses = []
    for inputs, targets in batches():
        optimiser.zero_grad()
        losses.append(step(inputs, targets))
        optimiser.step()
    return torch.stack(losses)


def losses_of_one_process(count):
    model = nn.Sequential(*layers(count))

    def step(inputs, targets):
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        return loss.detach()

    return train(model, step)


def compare(make_schedule, stages_per_rank, rank, ranks):
    count = stages_per_rank * ranks
    own = list(enumerate(layers(count)))[rank::ranks]
    device = torch.get_default_device()
    stages = [PipelineStage(layer, index, count, device) for index, layer in own]
    schedule = make_schedule(stages, MICROBATCHES, loss_fn=nn.functional.mse_loss)

    def step(inputs, targets):
        losses = []
        given = [inputs] if rank == 0 else []
        schedule.step(*given, target=targets if rank == ranks - 1 else None, losses=losses)
        return torch.stack(losses).mean().detach() if losses else torch.zeros([])

    dist.broadcast(losses := train([layer for _, layer in own], step), src=ranks - 1)
    reference = losses_of_one_process(count)
    assert reference[-1] < 0.9 * reference[0], reference
    torch.testing.assert_close(losses, reference, rtol=1e-4, atol=0)
    return (
        f"loss {losses[0]:.4f} to {losses[-1]:.4f}, off by {(losses - reference).abs().max():.1e}"
    )


def pipeline_1f1b(rank, ranks):
    def schedule(stages, *arguments, **options):
        return Schedule1F1B(stages[0], *arguments, **options)

    return compare(schedule, 1, rank, ranks)


def pipeline_interleaved(rank, ranks):
    return compare(ScheduleInterleaved1F1B, 2, rank, ranks)


CHECKS = [pipeline_1f1b, pipeline_interleaved]
