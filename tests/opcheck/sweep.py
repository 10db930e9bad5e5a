"""Runs opcheck on every built-in and example op: `python tests/opcheck/sweep.py [NAME ...]`.

A NAME is an op, a built-in library or an example's stem. It takes minutes, so it is a step of
.ci/run, and no part of `make test`.
"""

import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import jax
import numpy as np
import scipy.sparse

import jax_ops as jo
from jax_ops._native.builtin import load_builtin
from jax_ops.nn import _products, _rows
from jax_ops.sparse import _kernels
from jax_ops.testing._command import ops_of

ROOT = Path(__file__).parents[2]
# What gives a built-in library its rules.
WITH_RULES = {"products": _products.ops, "rows": _rows.library, "sparse": _kernels.ops}


def sources():
    """The folder of each built-in library, and each example's path without its suffix."""
    folders = [path for path in (ROOT / "xla_ffi/kernels").iterdir() if path.is_dir()]
    files = [path for path in (ROOT / "examples").rglob("*") if declares_ops(path)]
    return [*sorted(folders), *sorted({path.with_suffix("") for path in files})]


def declares_ops(path):
    if path.stem == "mjx_rollout":  # It has no op, and only the benchmarks install MuJoCo.
        return False
    return path.suffix == ".py" or (path.suffix == ".cc" and "JO_LIBRARY" in path.read_text())


def ops_in(source):
    if source.is_dir():
        return list(WITH_RULES.get(source.name, partial(load_builtin, source.name))())
    files = [source.with_suffix(suffix) for suffix in (".cc", ".py")]
    # The Python file adds rules to the ops of the C++ file, so its ops replace those.
    found = [op for path in files if path.exists() and declares_ops(path) for op in ops_of(path)]
    return list({op.schema: op for op in found}.values())


@cache
def valid_calls():
    """For ops whose callers guarantee more than the schema says: (arguments, keywords)."""
    rng = np.random.default_rng(0)

    def floats(*shape):
        return rng.normal(size=shape).astype(np.float32)

    def ints(*values):
        return np.array(values, np.int32)

    csr = ints(2, 0, 2, 1, 0), ints(0, 3, 3, 4)
    table, rows = floats(4, 19), (floats(3, 19), ints(3, 0, 1))
    matrix = scipy.sparse.csr_array(floats(5, 3).clip(0))
    matrices = [jo.sparse.CSR.from_scipy(a) for a in (matrix, matrix.T.tocsr())]
    where, qkv = floats(3, 19) > 0, (floats(19, 2, 3, 5), floats(7, 2, 5), floats(7, 2, 5))
    packed = _products.ops().linear_pack(floats(19, 21))
    rounded = jo.nn.Int8Weight.quantize(floats(19, 70))
    window = {"scale": 0.5, "before": 15, "after": 1}
    # A call has a bias or a shared bias, never both, and likewise a mask.
    sequences = [
        (*qkv, floats(2, 3, 19, 7), None, None, floats(19, 7) > -1, 17, 6),
        (*qkv, None, floats(19, 7), floats(2, 3, 19, 7) > -1, None, None, None),
    ]
    plus = {**window, "cap": 2.0, "boost": 1.25}
    dropped = (*sequences[0], floats(2, 3, 19, 7) > -1, None)
    return {
        "sparse_transpose.transpose_grad": [(matrices, {})],
        # As a loss layer does, its rule ignores the cotangent.
        "softmax_loss_cuda.softmax_loss": [((), {"nondifferentiable": ["logits"]})],
        "rows.layer_norm": [((floats(2, 3, 19), floats(3, 19), floats(3, 19)), {"eps": 1e-3})],
        "rows.softmax_grad": [((floats(3, 19) * where, None, floats(3, 19)), {})],
        "products.linear": [((), {"activation": name}) for name in ("none", "gelu")],
        "products.linear_packed": [
            ((floats(3, 19), packed, floats(21)), {"n": 21, "activation": "relu"})
        ],
        "products.linear_int8": [
            ((floats(3, 19), rounded.panels, floats(70)), {"n": 70, "activation": "relu"})
        ],
        "products.attention": [
            (inputs, {**window, "nondifferentiable": ["normalizer"]}) for inputs in sequences
        ],
        "products.attention_grad": [
            (
                (*inputs, *_products.ops().attention(*inputs, **window), floats(19, 2, 3, 5)),
                {**window, "for_bias": True},
            )
            for inputs in sequences
        ],
        "products.attention_plus": [(dropped, {**plus, "nondifferentiable": ["normalizer"]})],
        "products.attention_plus_grad": [
            (
                (*dropped, *_products.ops().attention_plus(*dropped, **plus), floats(19, 2, 3, 5)),
                {**plus, "for_bias": True},
            )
        ],
        "sparse.sparse_capacity": [((), {"capacity": 5})],
        "sparse.csr_matmul": [((floats(5), *csr, floats(3, 19)), {})],
        "sparse.csr_matmul_transposed": [((floats(5), *csr, floats(3, 19)), {"n": 4})],
        "sparse.csr_sampled_matmul": [((floats(3, 19), *csr, floats(4, 19)), {})],
        "sparse.csr_transpose": [((floats(5), *csr), {"n": 4})],
        "sparse.csr_rows": [(csr, {"n": 4})],
        "sparse.sgd_update": [((table, *rows, 0.1), {})],
        "sparse.adam_update": [((table, table / 2, table**2, *rows, np.full(6, 0.5)), {})],
    }


def check(names, source):
    """Returns whether each op that it checked passed."""
    calls, verdicts = valid_calls(), {}
    for op in ops_in(source):
        label = f"{source.name}.{op.name}"
        if names and not names & {source.name, op.name}:
            continue
        start, verdicts[label] = time.process_time(), True
        for args, keywords in calls.get(label, [((), {})]):
            try:
                print(f"{source.name}.{jo.testing.opcheck(op, *args, **keywords)}", flush=True)
            except (jo.testing.OpCheckError, TypeError, ValueError) as error:
                verdicts[label] = False
                print(f"FAILED {source.name}.{error}", flush=True)
        print(f"  {time.process_time() - start:.1f} s of CPU", flush=True)
    return verdicts


def start_worker():
    jax.config.update("jax_num_cpu_devices", 2)


def main(names):
    chosen = [source for source in sources() if source.name in names]
    chosen = chosen if names and len(chosen) == len(names) else sources()
    # Tracing holds the GIL, so threads would not help. A worker that crashes raises here.
    context, workers = multiprocessing.get_context("spawn"), min(os.cpu_count() or 1, 4)
    with ProcessPoolExecutor(workers, context, start_worker) as pool:
        parts = pool.map(partial(check, names), chosen)
        verdicts = {label: passed for part in parts for label, passed in part.items()}
    failed = [label for label, passed in verdicts.items() if not passed]
    print(f"{len(failed)} of {len(verdicts)} ops failed", *failed)
    return int(bool(failed) or not verdicts)


if __name__ == "__main__":
    sys.exit(main(set(sys.argv[1:])))
