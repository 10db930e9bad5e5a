"""Compiles a jaxpr of one item into the source of a kernel. docs/compiler.md has the stages.

Code outside this package uses only what is named here.
"""

from jax_ops._compiler.derivatives.replay import Replay
from jax_ops._compiler.derivatives.reversible import NoReverseMode
from jax_ops._compiler.emit.cuda import for_cuda
from jax_ops._compiler.emit.source import Signature, Source
from jax_ops._compiler.flatten.flattener import Flattened, flatten
from jax_ops._compiler.flatten.own import anywhere_p, call_op_p, check_p, map_p, refused_p
from jax_ops._compiler.flatten.primitives import is_simple, is_slow_in_batches, picks_signs
from jax_ops._compiler.flatten.writer import check_type, is_key
from jax_ops._compiler.format2 import names as format2
from jax_ops._compiler.gpu.plans import GpuPlan
from jax_ops._compiler.pipeline import Plan, plan
from jax_ops._compiler.profit.estimate import (
    Estimate,
    estimate,
    is_layer,
    is_worth_a_look,
    large_product,
)
from jax_ops._compiler.profit.regions import in_order
from jax_ops._compiler.profit.xla import xla_time
from jax_ops._compiler.refusals import Line, Unsupported
from jax_ops._compiler.target import GPU, Target, cpu
from jax_ops._compiler.tensor.description import Description, read
from jax_ops._compiler.tensor.flow import CALLEE, Convention
from jax_ops._compiler.tensor.verify import Malformed
from jax_ops._compiler.thresholds import LARGEST_CALL

__all__ = [
    "CALLEE",
    "GPU",
    "LARGEST_CALL",
    "Convention",
    "Description",
    "Estimate",
    "Flattened",
    "GpuPlan",
    "Line",
    "Malformed",
    "NoReverseMode",
    "Plan",
    "Replay",
    "Signature",
    "Source",
    "Target",
    "Unsupported",
    "anywhere_p",
    "call_op_p",
    "check_p",
    "check_type",
    "cpu",
    "estimate",
    "flatten",
    "for_cuda",
    "format2",
    "in_order",
    "is_key",
    "is_layer",
    "is_simple",
    "is_slow_in_batches",
    "is_worth_a_look",
    "large_product",
    "map_p",
    "picks_signs",
    "plan",
    "read",
    "refused_p",
    "xla_time",
]
