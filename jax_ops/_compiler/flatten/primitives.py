"""All that the compiler knows of each of JAX's primitives.

A primitive is compiled only with the parameters that are listed here, so one that a later JAX adds
cannot be dropped unseen. One that has no entry is traced through the JAX code that it lowers to.
None with a side effect is compiled.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from math import log
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._base.jaxprs import Equation, Params
from jax_ops._compiler.flatten import complex_numbers as z
from jax_ops._compiler.flatten import compounds as c
from jax_ops._compiler.flatten import (
    fourier,
    linear_algebra,
    panels,
    random_bits,
    rules,
    scans,
    sorting,
    spectra,
    windows,
)
from jax_ops._compiler.flatten.compounds import Compound
from jax_ops._compiler.flatten.rules import Rule, Tensors
from jax_ops._compiler.operations import OPERATIONS


@dataclass(frozen=True)
class Facts:
    # How it is flattened: by its rule where that `applies`, or else as its compound.
    rule: Rule | None = None
    applies: Callable[[Tensors, Tensors, Params], bool] = lambda xs, outs, params: True
    compound: Compound | None = None
    on_complex: Compound | None = None  # The compound for complex operands or results.
    # It is linear or only moves elements, so its rule serves each part of a complex or key array.
    by_parts: bool = False
    is_call: bool = False  # Its value is that of its body.
    picks_signs: bool = False  # It has several right answers, and ours may not be XLA's.
    refusal: str | None = None  # Why it is never compiled.

    params: str = ""  # The names of those that are honoured at any value.
    only: Mapping[str, Callable[[Any], bool]] = field(default_factory=dict)  # And at some.

    is_dear: bool = False  # A loop's gradient keeps its result, and does not compute it again.
    chooses: bool = False  # It, or its derivative, keeps an element of its operand.

    # How XLA runs it on a CPU: "fused" into its reader, in a loop "alone", an element at a time as
    # a "scalar", or by a "library".
    in_xla: str = "fused"
    cost: float = 1  # There, for each vector or each scalar.
    is_elementwise: bool = False
    is_view: bool = False

    def unhonoured(self, params: Params) -> str | None:
        """The name of a parameter that would be dropped. One that is None asks for nothing."""
        for name, value in params.items():
            is_honoured = value is None or name in _PLACEMENT or name in self.params.split()
            if not is_honoured and not (name in self.only and self.only[name](value)):
                return name
        return None


# Where an array lies has no bearing on its value.
_PLACEMENT = ("sharding", "out_sharding")
# The settings that may go with an equation. Compounds are traced under them, and no rule needs
# them.
CONTEXTS = frozenset(
    """abstract_mesh_context_manager compute_on_context_manager compute_type cur_abstract_mesh
    jax_allow_f16_reductions jax_no_collectives jax_partitioning
    jax_remove_size_one_mesh_axis_from_type jax_threefry_partitionable jax_to_pallas
    layout_tracing_mode remove_size_one_mesh_axis threefry_partitionable xla_metadata""".split()  # noqa: SIM905
)

# Our functions have one accuracy, of a few units in the last place, as XLA's have on a CPU.
_ACCURACY = {"accuracy": lambda wanted: isinstance(wanted, lax.AccuracyMode)}

PRIMITIVES: dict[str, Facts] = {}
NO_FACTS = Facts()


def facts_of(equation: Equation) -> Facts:
    return PRIMITIVES.get(equation.primitive.name, NO_FACTS)


def is_simple(equation: Equation) -> bool:
    """Whether it is known without flattening it that a kernel can compute it, bodies apart."""
    facts = facts_of(equation)
    is_limited = equation.primitive.name in ("eigh", "fft", "svd")
    return facts is not NO_FACTS and not (
        is_limited or facts.refusal or facts.unhonoured(equation.params)
    )


def picks_signs(equation: Equation) -> bool:
    return facts_of(equation).picks_signs and equation.params.get("compute_uv", True)


def is_slow_in_batches(equation: Equation) -> bool:
    """Whether XLA would run it under vmap for one item after another."""
    is_product = equation.primitive.name == "dot_general" and all(
        x.aval.ndim for x in equation.invars
    )
    return is_product or facts_of(equation).in_xla == "library"


def _add(names: str, params: str = "", **facts: Any) -> None:
    for name in names.split():
        PRIMITIVES[name] = Facts(params=params, **facts)


def _elementwise(names: str, **facts: Any) -> None:
    """Each name may be followed by a colon and its name in operations.py."""
    for name, _, ours in (word.partition(":") for word in names.split()):
        rule, cost = partial(rules.elementwise, ours or name), OPERATIONS[ours or name].cost
        _add(name, rule=rule, cost=cost, is_elementwise=True, only=_ACCURACY, **facts)


def _also(names: str, **facts: Any) -> None:
    for name in names.split():
        PRIMITIVES[name] = replace(PRIMITIVES[name], **facts)


def _is_exact(precision: object) -> bool:
    """A level of precision is a least one. An algorithm says how to round."""
    return isinstance(precision, tuple | lax.Precision)


# Calls, loops and branches, which the flattener has methods for.
_JIT = """jaxpr name inline keep_unused donated_invars ctx_mesh in_shardings out_shardings
    in_layouts out_layouts"""
_add("jit", _JIT, is_call=True, only={"compiler_options_kvs": lambda options: not options})
_add("call closed_call eval_jaxpr", "call_jaxpr name", is_call=True)
_add("composite", "jaxpr call_jaxpr name attributes version", is_call=True)
_add("xla_metadata_call", "jaxpr xla_metadata", is_call=True)
_add("remat2", "jaxpr differentiated policy prevent_cse", is_call=True)
_add("custom_jvp_call", "call_jaxpr jvp_jaxpr_fun num_consts symbolic_zeros", is_call=True)
_VJP = "call_jaxpr fwd_jaxpr_thunk bwd out_trees num_consts symbolic_zeros"
_add("custom_vjp_call", _VJP, is_call=True)
_add("scan", "jaxpr length reverse unroll num_consts num_carry ft_in ft_out")
_add("while", "cond_jaxpr cond_nconsts body_jaxpr body_nconsts")
_add("cond", "branches branches_platforms")
_add("platform_index", "platforms", rule=rules.platform_index)
_add("jax_ops_map", "jaxpr length mapped summed")
_add("jax_ops_check", "message")
_add("jax_ops_refused", "reason")
_add("jax_ops_call_op", "callee types", rule=rules.call)
_add("shard_map xla_pmap", refusal="it is mapped over devices")
_add("custom_vmap_call", refusal="a custom_vmap rule may look across the batch")

# What leaves a value as it is.
_unchanged = partial(_add, rule=rules.unchanged, by_parts=True, cost=0)
_unchanged("copy create_linear jax_ops_anywhere random_clone stage stop_gradient")
_unchanged("name", "name")
_unchanged("pvary", "axes")
_unchanged("device_put", "devices srcs copy_semantics")
_unchanged("reshard", "dst_sharding concrete_mesh")
_unchanged("layout_constraint sharding_constraint", "layout context_mesh unconstrained_dims")
_unchanged("xla_metadata_value", "xla_metadata_kvs")
_add("optimization_barrier", rule=rules.barrier, by_parts=True)

# Arithmetic.
_elementwise("add add_any:add sub neg", by_parts=True)
_elementwise("abs and ceil div eq floor fma fmuladd:fma ge gt is_finite:isfinite le lt max min ne")
_elementwise("not or shift_left shift_right_arithmetic shift_right_logical sign sqrt xor")
_elementwise("jax_ops_largest:largest threefry2x32:threefry")
_elementwise("mul", params="out_dtype")
_elementwise(
    """acos acosh asin asinh atan atan2 atanh bessel_i0e:i0e bessel_i1e:i1e cbrt cos cosh digamma
    erf erf_inv:erfinv erfc exp exp2 expm1 lgamma log log1p log2 logistic:sigmoid polygamma pow
    rsqrt sin sinh tan tanh zeta""",
    is_dear=True,
)
_add("igamma igammac", is_dear=True)
_add("rem", rule=rules.remainder)
_add("convert_element_type", "new_dtype weak_type", rule=rules.convert, on_complex=z.convert)
_add(
    "bitcast_convert_type",
    "new_dtype",
    rule=partial(rules.elementwise, "bitcast"),
    applies=lambda xs, outs, _: xs[0].dtype.itemsize == outs[0].dtype.itemsize,
    compound=c.bitcast,
)
_add(
    "round",
    "rounding_method",
    rule=partial(rules.elementwise, "round"),
    applies=lambda xs, outs, p: p["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN,
    compound=c.round_away,
)
_add(
    "select_n",
    rule=rules.select,
    applies=lambda xs, outs, _: len(xs) == 3 and xs[0].dtype == np.dtype(bool),
    compound=c.select_n,
    by_parts=True,
)
_add("acospi", compound=c.widened(lambda x: lax.acos(x) / np.pi))
_add("asinpi", compound=c.widened(lambda x: lax.asin(x) / np.pi))
_add("atan2pi", compound=c.widened(lambda y, x: lax.atan2(y, x) / np.pi))
_add("atanpi", compound=c.widened(lambda x: lax.atan(x) / np.pi))
_add("cospi", compound=c.widened(c.cospi))
_add("sinpi", compound=c.widened(c.sinpi))
_add("tanpi", compound=c.widened(lambda x: c.sinpi(x) / c.cospi(x)))
_add("exp2m1", compound=c.widened(c.exp2m1))
_add("log2p1", compound=c.widened(lambda x: lax.log1p(x) / log(2)))
_add("clamp", compound=lambda low, x, high: lax.min(lax.max(x, low), high))
_add("clz", compound=c.clz)
_add("population_count", compound=c.population_count)
_add("integer_pow", "y", compound=c.integer_pow)
_add("square", compound=lambda x: x * x)
_add("mulhi", compound=c.mulhi)
_add("nextafter", compound=c.nextafter)
_add("reduce_precision", "exponent_bits mantissa_bits", compound=c.reduce_precision)
_add("eq_to", compound=lambda x, y: sorting.ordered(x) == sorting.ordered(y))
_add("le_to", compound=lambda x, y: sorting.ordered(x) <= sorting.ordered(y))
_add("lt_to", compound=lambda x, y: sorting.ordered(x) < sorting.ordered(y))

# What makes arrays, or moves their elements.
_moving = partial(_add, by_parts=True, cost=0)
_moving("broadcast_in_dim", "shape broadcast_dimensions", rule=rules.broadcast)
_moving("concatenate", "dimension", rule=rules.direct("concatenate", axis="dimension"))
_moving("empty empty2", "shape dtype memory_space", rule=rules.direct("empty"))
_moving("pad", "padding_config", rule=rules.pad)
_moving("reshape", "new_sizes dimensions", rule=rules.reshape)
_moving("rev", "dimensions", rule=rules.reverse)
_moving("slice", "start_indices limit_indices strides", rule=rules.strided_slice)
_moving("split", "axis sizes", rule=rules.split)
_moving("squeeze", "dimensions", rule=rules.squeeze)
_moving("stack", "axis", rule=rules.stack)
_moving("unstack", "axis", rule=rules.unstack)
_moving("transpose", "permutation", rule=rules.transpose)
_add("iota", "dimension shape dtype", rule=rules.direct("iota", axis="dimension"))
_add("tile", "reps", compound=c.tile)

# Indexing.
_INDEXING = "dimension_numbers mode indices_are_sorted unique_indices"
_reading = partial(_moving, is_dear=True, chooses=True)
_reading("dynamic_slice", "slice_sizes", rule=rules.direct("slice_at"))
_reading("gather", f"{_INDEXING} slice_sizes fill_value", rule=rules.gather)
_moving("dynamic_update_slice", rule=rules.update_at)
_SCATTER = f"{_INDEXING} update_jaxpr update_consts"
_moving("scatter", _SCATTER, rule=partial(rules.scatter, None))
_moving("scatter-add", _SCATTER, rule=partial(rules.scatter, "add"))
_moving("scatter-sub", _SCATTER, rule=partial(rules.scatter, "sub"))
_add("scatter-mul scatter_mul", _SCATTER, rule=partial(rules.scatter, "mul"))
_add("scatter-min", _SCATTER, rule=partial(rules.scatter, "min"), chooses=True)
_add("scatter-max", _SCATTER, rule=partial(rules.scatter, "max"), chooses=True)

# Reductions, running totals and sorts.
_add("reduce_sum", "axes", rule=partial(rules.reduce, "add"), by_parts=True)
_add("reduce_prod", "axes", rule=partial(rules.reduce, "mul"))
_add("reduce_max", "axes", rule=partial(rules.reduce, "max"), chooses=True)
_add("reduce_min", "axes", rule=partial(rules.reduce, "min"), chooses=True)
_add("reduce_and", "axes", rule=partial(rules.reduce, "and"))
_add("reduce_or", "axes", rule=partial(rules.reduce, "or"))
_add("reduce_xor", "axes", rule=partial(rules.reduce, "xor"))
_add("reduce", "computation dimensions jaxpr", compound=scans.reduce)
_add("argmax", "axes index_dtype", compound=partial(sorting.arg_extreme, jnp.max))
_add("argmin", "axes index_dtype", compound=partial(sorting.arg_extreme, jnp.min))
_add("cumsum", "axis reverse", compound=partial(scans.cumulative, lax.add))
_add("cumprod", "axis reverse", compound=partial(scans.cumulative, lax.mul))
_add("cumlogsumexp", "axis reverse", compound=partial(scans.cumulative, jnp.logaddexp))
_add("cummax", "axis reverse", compound=partial(scans.in_turn, lax.max))
_add("cummin", "axis reverse", compound=partial(scans.in_turn, lax.min))
_add("sort", "dimension is_stable num_keys", compound=sorting.sort, is_dear=True, chooses=True)
_add("top_k", "axis k is_stable", compound=sorting.top_k)

# Products and windows.
_product = partial(_add, only={"precision": _is_exact})
_product("dot_general", "dimension_numbers preferred_element_type", rule=rules.dot)
_CONVOLUTION = """dimension_numbers window_strides padding lhs_dilation rhs_dilation
    feature_group_count batch_group_count preferred_element_type"""
_product("conv_general_dilated", _CONVOLUTION, compound=windows.convolution)
_WINDOW = "window_dimensions window_strides padding base_dilation window_dilation"
_add("reduce_window", f"{_WINDOW} jaxpr consts", compound=windows.general)
_add("reduce_window_max", _WINDOW, compound=partial(windows.extreme, lax.max))
_add("reduce_window_min", _WINDOW, compound=partial(windows.extreme, lax.min))
_add("reduce_window_sum", _WINDOW, compound=windows.window_sum)
_add("select_and_gather_add", f"{_WINDOW} select_prim", compound=windows.gather_chosen)
_add("select_and_scatter_add", f"{_WINDOW} select_prim", compound=windows.scatter_chosen)

# Linear algebra.
_matrices = linear_algebra.on_matrices
_add("cholesky", compound=_matrices(panels.cholesky), is_dear=True)
_add("lu", compound=_matrices(panels.lu), is_dear=True)
_add("geqrf", compound=_matrices(linear_algebra.geqrf))
_add("householder_product", compound=_matrices(linear_algebra.householder_product))
_TRIANGULAR = "left_side lower transpose_a conjugate_a unit_diagonal"
_add("triangular_solve", _TRIANGULAR, compound=panels.triangular_solve)
_add(
    "eigh",
    "lower sort_eigenvalues algorithm",
    compound=spectra.eigh,
    is_dear=True,
    picks_signs=True,
)
_add(
    "svd",
    "full_matrices compute_uv algorithm",
    compound=spectra.svd,
    is_dear=True,
    picks_signs=True,
)
_add("fft", "fft_type fft_lengths", compound=fourier.fft, is_dear=True)
_add(
    "tridiagonal_solve",
    compound=linear_algebra.tridiagonal,
    only={"perturb_singular": lambda perturbs: not perturbs},
)

# Random numbers.
_add("iota_2x32_shape", "shape", compound=random_bits.counters)
_add(
    "random_bits",
    "bit_width shape",
    compound=random_bits.bits,
    only={"num_streams": lambda count: count == 1},
    is_dear=True,
)
_add("random_fold_in", compound=random_bits.fold_in)
_add("random_gamma", "log_space", compound=random_bits.gamma, is_dear=True)
_add("random_gamma_grad", compound=lambda a, x: lax.random_gamma_grad(*jnp.broadcast_arrays(a, x)))
_add("random_poisson", "dtype", compound=random_bits.poisson)
_add("random_seed", "impl", compound=random_bits.seed)
_add("random_split", "shape", compound=random_bits.split)
_add("random_unwrap")
_add("random_wrap", "impl")
_add("raw_bits", "shape", compound=random_bits.raw_bits)

# Complex numbers. What has no compound here works by parts, or is in operations.py.
_add("complex imag real")
_add("conj", "input_dtype", on_complex=lambda x, **_: lax.complex(x.real, -x.imag))
_also("acos", on_complex=z.acos)
_also("acosh", on_complex=z.acosh)
_also("asin", on_complex=z.asin)
_also("asinh", on_complex=lambda x: z.times_i(z.asin(z.times_i(x)), -1))
_also("atan", on_complex=lambda x: z.times_i(z.atanh(z.times_i(x)), -1))
_also("atanh", on_complex=z.atanh)
_also("dot_general", on_complex=z.dot)
_also("eq", on_complex=lambda x, y: (x.real == y.real) & (x.imag == y.imag))
_also("exp2", on_complex=lambda x, **_: jnp.exp(x * x.real.dtype.type(np.log(2))))
_also("expm1", on_complex=z.expm1)
_also("log1p", on_complex=z.log1p)
_also("log2", on_complex=lambda x, **_: jnp.log(x) * x.real.dtype.type(1 / np.log(2)))
_also("logistic", on_complex=lambda x, **_: 1 / (1 + jnp.exp(-x)))
_also("max", on_complex=lambda x, y: jnp.where(z.is_less(x, y), y, x))
_also("min", on_complex=lambda x, y: jnp.where(z.is_less(x, y), x, y))
_also("mul", on_complex=lambda x, y, **_: z.product(lax.mul, x, y))
_also("ne", on_complex=lambda x, y: (x.real != y.real) | (x.imag != y.imag))
_also("reduce_max", on_complex=z.reduction(lax.max, -np.inf))
_also("reduce_min", on_complex=z.reduction(lax.min, np.inf))
_also("reduce_prod", on_complex=z.reduction(lax.mul, 1))
_also("rsqrt", on_complex=lambda x, **_: 1 / jnp.sqrt(x))
_also("sign", on_complex=z.unit)

# What XLA takes for each, where that is not what an operation of ours does.
_also("convert_element_type integer_pow select_n square clamp", is_elementwise=True)
_also("broadcast_in_dim reshape slice squeeze transpose", is_view=True)
_also("acos asin atan atan2 cbrt cos pow sin tan", in_xla="scalar", cost=40)
_also("concatenate dynamic_update_slice pad reduce_window_sum stack", in_xla="alone", cost=3)
_also("reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum", in_xla="alone", cost=3)
_also("conv_general_dilated dot_general", in_xla="alone")
_also("cumlogsumexp cummax cummin cumprod cumsum", in_xla="alone", cost=24)
_also("argmax argmin", in_xla="scalar", cost=6)
_also("gather", in_xla="scalar", cost=3)
_also(
    "scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub", in_xla="scalar", cost=10
)
_also("sort", in_xla="scalar", cost=300)
_also("top_k", in_xla="scalar", cost=10)
_also("random_bits random_fold_in random_split threefry2x32", in_xla="alone", cost=300)
_also("random_gamma random_poisson", in_xla="scalar", cost=3000)
_also("cholesky geqrf householder_product lu triangular_solve tridiagonal_solve", in_xla="library")
_also("eigh svd", in_xla="library", cost=20)
_also("fft", in_xla="scalar", cost=4)
