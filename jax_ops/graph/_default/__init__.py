"""The back end "default": finds layers by what they compute, and runs them with jax_ops.nn.

It is written as a user's would be: from the public names of jax_ops.graph and jax_ops.nn alone.
"""

from collections.abc import Callable, Mapping, Sequence

from jax_ops.graph import Backend, Graph
from jax_ops.graph._default.dense import dense_layers
from jax_ops.graph._default.int8 import int8_weights
from jax_ops.graph._default.norms import norms
from jax_ops.graph._default.softmax import softmaxes

_SWITCHES = ("attention", "softmax", "cross_entropy", "norms", "dense", "pack")


class _Default(Backend):
    def steps(self, options: Mapping[str, object]) -> Sequence[Callable[[Graph], None]]:
        for name, value in options.items():
            if value not in (True, False) and not (value is None and name in _SWITCHES):
                raise TypeError(f"the option {name} must be True or False, not {value!r:.60}")
        # Attention comes first, since with one head its products would pass for dense layers.
        return [softmaxes, norms, int8_weights, dense_layers]


DEFAULT = _Default("default", options=dict.fromkeys(_SWITCHES) | {"int8": False, "untimed": False})
