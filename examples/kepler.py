"""An iterative solver with an implicit derivative, written in JAX."""

from pathlib import Path

import jax

import jax_ops as jo

kepler = jo.load(Path(__file__).with_suffix(".cc")).kepler


@kepler.def_jvp
def kepler_jvp(inputs: tuple, outputs: tuple, tangents: tuple) -> tuple:
    # From M = E - e sin E: dM = (1 - e cos E) dE - sin E de. It holds at e = 0 too.
    (_, ecc), (sin, cos), (d_mean, d_ecc) = inputs, outputs, tangents
    d_anomaly = (d_mean + sin * d_ecc) / (1 - ecc * cos)
    return cos * d_anomaly, -sin * d_anomaly


if __name__ == "__main__":
    print(kepler(1.0, 0.3))
    print("d sin E / de at e = 0:", jax.grad(lambda ecc: kepler(1.0, ecc).sin)(0.0))
