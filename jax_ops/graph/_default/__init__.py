"""The back end "default": finds layers by what they compute, and runs them with jax_ops.nn."""

from jax_ops.graph._backend import Backend
from jax_ops.graph._default.dense import dense_layers
from jax_ops.graph._default.norms import norms
from jax_ops.graph._default.softmax import softmaxes

_SWITCHES = ("attention", "softmax", "cross_entropy", "norms", "dense", "pack")

# Attention comes first, since its products would pass for dense layers where there is one head.
DEFAULT = Backend("default", [softmaxes, norms, dense_layers], dict.fromkeys(_SWITCHES, True))
