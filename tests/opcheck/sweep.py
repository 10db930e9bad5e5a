"""Runs opcheck on the example ops and the built-in ops: `python tests/opcheck/sweep.py [NAME ...]`.

It takes minutes, so pytest runs only a sample, in test_shipped_ops.py.
"""

import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import scipy.sparse

import jax_ops as jo
from jax_ops.nn import _products, _rows
from jax_ops.sparse import _kernels

EXAMPLES = Path(__file__).parents[2] / "examples"


def libraries():
    for source in sorted(EXAMPLES.glob("*.cc")):
        if not source.with_suffix(".py").exists():
            yield jo.load(source)
    # These add rules, or have no C++.
    for name in ("adam", "kepler", "stateful", "python_bessel", "python_softmax_loss"):
        for value in runpy.run_path(EXAMPLES / f"{name}.py").values():
            if isinstance(value, jo.Op | jo.Library):
                yield [value] if isinstance(value, jo.Op) else value
    yield from (_rows.library(), _products.ops(), _kernels.ops())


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
    where, qkv = floats(3, 19) > 0, (floats(19, 2, 3, 5), floats(7, 2, 5), floats(7, 2, 5))
    packed = _products.ops().linear_pack(floats(19, 21))
    window = {"scale": 0.5, "before": 15, "after": 1, "nondifferentiable": ["normalizer"]}
    return {
        "transpose_grad": [(map(jo.sparse.CSR.from_scipy, (matrix, matrix.T.tocsr())), {})],
        "layer_norm": [((floats(2, 3, 19), floats(3, 19), floats(3, 19)), {"eps": 1e-3})],
        "softmax_grad": [((floats(3, 19) * where, None, floats(3, 19)), {})],
        "linear": [((), {"activation": name}) for name in ("none", "gelu")],
        "linear_packed": [((floats(3, 19), packed, floats(21)), {"n": 21, "activation": "relu"})],
        "sparse_capacity": [((), {"capacity": 5})],
        # A call has a bias or a shared bias, never both, and likewise a mask.
        "attention": [
            ((*qkv, floats(2, 3, 19, 7), None, None, floats(19, 7) > -1, 17, 6), window),
            ((*qkv, None, floats(19, 7), floats(2, 3, 19, 7) > -1, None, None, None), window),
        ],
        "csr_matmul": [((floats(5), *csr, floats(3, 19)), {})],
        "csr_matmul_transposed": [((floats(5), *csr, floats(3, 19)), {"n": 4})],
        "csr_sampled_matmul": [((floats(3, 19), *csr, floats(4, 19)), {})],
        "csr_transpose": [((floats(5), *csr), {"n": 4})],
        "csr_rows": [(csr, {"n": 4})],
        "sgd_update(table": [((table, *rows, 0.1), {})],
        "adam_update(table": [((table, table / 2, table**2, *rows, np.full(6, 0.5)), {})],
    }


def main(names):
    jax.config.update("jax_num_cpu_devices", 2)
    calls, failures = valid_calls(), 0
    for op in (op for library in libraries() for op in library if not names or op.name in names):
        # Two libraries may share an op's name, so a key may go on to its first argument.
        own = calls.get(op.name) or calls.get(op.schema.partition(":")[0], [((), {})])
        for args, keywords in own:
            try:
                print(jo.testing.opcheck(op, *args, **keywords), flush=True)
            except (jo.testing.OpCheckError, TypeError) as error:
                failures += 1
                print(f"FAILED: {error}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
