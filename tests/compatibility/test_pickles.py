"""pickles1.pickle holds, by name, what release 0.1.0 pickled in the folder `examples`."""

import pickle
import pickletools
import pkgutil
from pathlib import Path

import jax
import numpy as np
import pytest
from support import EXAMPLES, assert_close, run_python

import jax_ops as jo

FILE = Path(__file__).with_name("pickles1.pickle")
PICKLES = pickle.loads(FILE.read_bytes())
A, X = np.float32([[1, 0, 2], [0, 0, 0]]), np.float32([1, 2, 3])


def csr():
    return jo.sparse.CSR.from_dense(A)


# What to do with each, and the answer.
USES = {
    "file": (lambda swish: swish(X), X / (1 + np.exp(-X))),
    "library": (lambda library: library.kepler(0.0, 0.0).cos, 1),
    "result": (lambda result: result.cos - result.sin, 1),
    "inline": (lambda scale: scale(X), 2 * X),
    "elementwise": (lambda twice: twice(X), 2 * X),
    "cuda_kernel": (lambda twice: twice.platforms == ("cuda",), True),
    "python": (lambda product: jax.value_and_grad(product)(2.0, 3.0), (6, 3)),
    "sparse": (lambda times: jax.grad(lambda x: times(csr(), x).sum())(X), A.sum(0)),
    "overloaded": (lambda times: times(csr(), X) + times(A, X), 2 * A @ X),
    "overloads of a file": (lambda transpose: transpose(A), A.T),
    "one overload": (lambda transpose: transpose(csr()).to_dense(), A.T),
    "csr": (lambda a: a @ X, A @ X),
    "rows": (lambda a: a @ X, A @ X),
    "errors": (lambda errors: [str(error) for error in errors] == list("blsg"), True),
    "report": (lambda report: report.passed == ["vmap"], True),
}


def modules_named(stored):
    words = (word for _, word, _ in pickletools.genops(stored) if isinstance(word, str))
    return {word for word in words if word.startswith("jax_ops")}


@pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="its paths start with /proc")
@pytest.mark.parametrize("name", sorted(PICKLES.keys() - {"public"}))
def test_a_pickle_of_the_first_release_works_and_pickles_again_by_public_names(name, monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    use, expected = USES[name]
    again = pickle.dumps(pickle.loads(PICKLES[name]))
    assert_close(use(pickle.loads(again)), expected)
    if name != "result":
        assert [module for module in modules_named(again) if "._" in module] == []


def test_every_public_function_and_class_is_found_again():
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    for path, value in pickle.loads(PICKLES["public"]).items():
        assert value is pkgutil.resolve_name(path)


@pytest.mark.slow
def test_a_pickle_may_be_the_first_to_import_the_package():
    code = "import pickle, sys; print(pickle.loads(pickle.load(open(sys.argv[1], 'rb'))['python']))"
    assert "product(x: T, y: T)" in run_python(code, FILE)
