"""Models in ONNX Runtime. Their files are kept in the user's cache, since they are slow to make."""

import hashlib
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import machine

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jax_ops_benchmarks"
FUSED = "com.microsoft"  # The domain of its own operators.

Types = Mapping[str, tuple[type, Sequence[int | str]]]  # Each array's dtype and shape.


def cached(name: str, write: Callable[[Path], None]) -> Path:
    """The file that `write` makes. An edit to the models, or a new release, makes it again."""
    sources = [path.read_text() for path in sorted(Path(__file__).parent.glob("*in_onnx.py"))]
    digest = hashlib.sha256(repr((metadata.version("onnxruntime"), sources)).encode())
    path = CACHE / name / f"{digest.hexdigest()[:16]}.onnx"
    if not path.exists():
        shutil.rmtree(path.parent, ignore_errors=True)
        path.parent.mkdir(parents=True)
        write(draft := path.with_name("draft.onnx"))
        draft.rename(path)
    return path


def session(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = machine.cores()
    # Its threads spin within a run, and then leave the cores to the next contender.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


class Builder:
    """Writes a graph, one operator at a time. An array among the inputs becomes a weight."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self._weights: list[Any] = []

    def __call__(self, op: str, *inputs: Any, results: int = 1, **attributes: object) -> Any:
        from onnx import helper

        names = [x if isinstance(x, str) else self.weight(x) for x in inputs]
        outputs = [f"{op}_{len(self.nodes)}_{k}" for k in range(results)]
        self.nodes.append(helper.make_node(op, names, outputs, outputs[0], **attributes))
        return outputs[0] if results == 1 else outputs

    def weight(self, array: Any) -> str:
        from onnx import numpy_helper

        name = f"weight_{len(self._weights)}"
        self._weights.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def model(self, inputs: Types, outputs: Types) -> Any:
        from onnx import helper

        def declared(types: Types) -> list[Any]:
            return [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(t)), s)
                for name, (t, s) in types.items()
            ]

        graph = helper.make_graph(
            self.nodes, "model", declared(inputs), declared(outputs), self._weights
        )
        versions = [helper.make_opsetid("", 21), helper.make_opsetid(FUSED, 1)]
        return helper.make_model(graph, opset_imports=versions, ir_version=10)

    def dense(self, x: str, layer: Any) -> str:
        """Of a layer of Flax NNX, as is `layer_norm`."""
        return self("Add", self("MatMul", x, layer.kernel[...]), layer.bias[...])

    def layer_norm(self, x: str, layer: Any) -> str:
        weights = layer.scale[...], layer.bias[...]
        return self("LayerNormalization", x, *weights, axis=-1, epsilon=layer.epsilon)


def optimised(
    name: str, kind: str, build: Callable[[], Any], inputs: Mapping[str, np.ndarray]
) -> Callable[[], np.ndarray]:
    """Runs what the transformer optimiser makes of a model, by its recipe for this `kind`."""

    def write(path: Path) -> None:
        from onnxruntime.transformers import optimizer

        optimizer.optimize_model(build(), kind, opt_level=0).save_model_to_file(str(path))

    running = session(cached(name, write))
    return lambda: running.run(None, inputs)[0]
