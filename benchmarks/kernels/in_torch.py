"""The row workloads in PyTorch, for a whole batch, under `torch.compile`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from benchmarks import machine


def gated_norm(x: Tensor, gate: Tensor, w: Tensor) -> Tensor:
    h = x * torch.nn.functional.silu(gate)
    return h * torch.rsqrt((h * h).mean(-1, keepdim=True) + 1e-6) * w


def rotary_norm(q: Tensor, w: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    q = q * torch.rsqrt((q * q).mean(-1, keepdim=True) + 1e-6) * w
    (a, b), cos, sin = q.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def distillation(student: Tensor, teacher: Tensor) -> Tensor:
    log_p = (teacher / 2).log_softmax(-1)
    return (log_p.exp() * (log_p - (student / 2).log_softmax(-1))).sum(-1)


FUNCTIONS = {f.__name__: f for f in (gated_norm, rotary_norm, distillation)}


def contender(name: str, args: list[jax.Array], gradient: bool) -> Callable[[], Any] | None:
    if not (function := FUNCTIONS.get(name)):
        return None
    torch.set_num_threads(machine.cores())
    torch.compiler.reset()  # It gives up on a function that it has compiled too often.
    dtype = getattr(torch, args[0].dtype.name)
    xs = [torch.tensor(np.asarray(x, "f"), dtype=dtype, requires_grad=gradient) for x in args]
    if not gradient:
        value = torch.compile(function, dynamic=False)
        return lambda: value(*xs)
    loss = torch.compile(lambda *xs: function(*xs).square().sum(), dynamic=False)
    return lambda: (y := loss(*xs), torch.autograd.grad(y, xs))
