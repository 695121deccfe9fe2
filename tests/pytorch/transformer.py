"""A decoder as TorchTitan trains it in eager mode: FSDP2, bf16 arithmetic and fused AdamW."""

import dataclasses
import functools

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts


@dataclasses.dataclass
class Shape:
    hidden: int
    layers: int
    head: int
    key_heads: int
    wide: int
    words: int
    tokens: int
    batch: int
    is_gated: bool = True
    recompute: str = "none"
    micro_batches: int = 1

    def training(self, ranks=1):
        """The scenario's step that describes it."""
        model = {
            "model_type": "llama" if self.is_gated else "nemotron",
            "hidden_size": self.hidden,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.hidden // self.head,
            "num_key_value_heads": self.key_heads,
            "intermediate_size": self.wide,
            "vocab_size": self.words,
        }
        return {
            "model": model,
            "framework": "pytorch",
            "zero": "fsdp",
            "seq_len": self.tokens,
            "micro_batch": self.batch,
            "global_batch": ranks * self.batch * self.micro_batches,
            "recompute": self.recompute,
        }


def rotate(heads, turns):
    pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(3).type_as(heads)


class Layer(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.head = shape.head
        linear = functools.partial(nn.Linear, bias=False)
        self.norms = nn.ModuleList(nn.RMSNorm(shape.hidden) for _ in range(2))
        widths = [shape.hidden, shape.key_heads * shape.head, shape.key_heads * shape.head]
        self.projections = nn.ModuleList(linear(shape.hidden, each) for each in widths)
        self.out = linear(shape.hidden, shape.hidden)
        self.gate = linear(shape.hidden, shape.wide) if shape.is_gated else None
        self.up = linear(shape.hidden, shape.wide)
        self.down = linear(shape.wide, shape.hidden)

    def attend(self, x, turns):
        queries, keys, values = (each(x).unflatten(2, (-1, self.head)) for each in self.projections)
        heads = [rotate(queries, turns), rotate(keys, turns), values]
        mixed = functional.scaled_dot_product_attention(
            *(each.transpose(1, 2) for each in heads), is_causal=True, enable_gqa=True
        )
        return self.out(mixed.transpose(1, 2).flatten(2))

    def transform(self, x):
        if self.gate is None:
            return self.down(functional.gelu(self.up(x)))
        return self.down(functional.silu(self.gate(x)) * self.up(x))

    def forward(self, x, turns):
        x = x + self.attend(self.norms[0](x), turns)
        return x + self.transform(self.norms[1](x))


def keep_attention_and_every_other_matmul():
    matmuls = {False: 0, True: 0}

    def policy(context, operation, *arguments, **options):
        is_matmul = operation is torch.ops.aten.mm.default
        matmuls[context.is_recompute] += is_matmul
        is_kept = "scaled_dot_product" in str(operation)
        is_kept |= is_matmul and matmuls[context.is_recompute] % 2 == 1
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


WRAPPERS = {
    "none": lambda layer: layer,
    "full": functools.partial(checkpoint_wrapper, preserve_rng_state=False),
    "by-operation": functools.partial(
        checkpoint_wrapper,
        context_fn=keep_attention_and_every_other_matmul,
        preserve_rng_state=False,
    ),
}


class Decoder(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.embedding = nn.Embedding(shape.words, shape.hidden)
        wrap = WRAPPERS[shape.recompute]
        self.layers = nn.ModuleList(wrap(Layer(shape)) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.hidden)
        self.output = nn.Linear(shape.hidden, shape.words, bias=False)
        speeds = 10_000 ** -(torch.arange(0, shape.head, 2) / shape.head)
        angles = torch.outer(torch.arange(shape.tokens), speeds)[:, None]
        self.turns = torch.polar(torch.ones_like(angles), angles)

    def forward(self, text):
        x = self.embedding(text)
        for layer in self.layers:
            x = layer(x, self.turns)
        return self.output(self.norm(x))


def trainer(shape, mesh):
    """Returns a function that takes one step."""
    with torch.device(mesh.device_type):
        model = Decoder(shape)
    for part in [*model.layers, model]:
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step():
        for _ in range(shape.micro_batches):
            text = torch.randint(shape.words, [shape.batch, shape.tokens], device=mesh.device_type)
            functional.cross_entropy(model(text).flatten(0, 1).float(), text.flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimiser.step()
        optimiser.zero_grad()

    return step
