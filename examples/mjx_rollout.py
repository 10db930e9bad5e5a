"""Speeds up an unedited MJX rollout by changing `jax.jit` to `jo.optimize_for`.

It needs `pip install mujoco-mjx`. The `vmap` over scenes is inside the function.
"""

import time

import jax
import mujoco
import numpy as np
from mujoco import mjx

import jax_ops as jo

CART_POLE = """
<mujoco><option timestep="0.01"><flag contact="disable"/></option><worldbody>
  <body><joint name="x" type="slide" axis="1 0 0" damping=".05"/><geom type="box" size=".2 .1 .1"/>
    <body><joint axis="0 1 0" damping=".01"/><geom type="capsule" fromto="0 0 0 0 0 1" size=".04"/>
  </body></body></worldbody><actuator><motor joint="x" gear="50"/></actuator></mujoco>"""

model = mujoco.MjModel.from_xml_string(CART_POLE)
on_device, start = mjx.put_model(model), mjx.make_data(model)


@jax.vmap
def rollouts(controls):
    def step(data, control):
        data = mjx.step(on_device, data.replace(ctrl=control))
        return data, data.qpos

    return jax.lax.scan(step, start, controls)[1]


def timed(function, controls):
    """The result, and the least seconds of five calls after the first."""
    result, seconds = function(controls).block_until_ready(), []
    for _ in range(5):
        began = time.perf_counter()
        function(controls).block_until_ready()
        seconds.append(time.perf_counter() - began)
    return result, min(seconds)


def main():
    controls = 0.3 * jax.random.normal(jax.random.key(0), (256, 100, model.nu))
    due, before = timed(jax.jit(rollouts), controls)
    got, after = timed(jo.optimize_for(rollouts), controls)
    np.testing.assert_allclose(got, due, atol=1e-3)
    print("256 cart-poles, 100 steps each")
    print(f"jax.jit          {1e3 * before:7.2f} ms")
    print(f"jo.optimize_for  {1e3 * after:7.2f} ms, {before / after:.0f} times as fast")


if __name__ == "__main__":
    main()
