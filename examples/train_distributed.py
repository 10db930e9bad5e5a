"""Trains data-parallel in two processes on this machine, and again in one, with C++ ops.

The processes share a build cache, so on a cold one each library is still compiled once.
"""

import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo


def train(port: int, processes: int, rank: int) -> None:
    jax.config.update("jax_platforms", "cpu")
    if processes > 1:
        address = f"localhost:{port}"
        jax.distributed.initialize(address, processes, rank, coordinator_bind_address=address)
    rms_norm = jo.load(Path(__file__).with_name("rms_norm.cc")).rms_norm

    def loss_of(params: dict, x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.mean((rms_norm(x, params["scale"]) @ params["w"] - y) ** 2)

    @jax.jit
    def step(params: dict, x: jax.Array, y: jax.Array) -> tuple[dict, jax.Array]:
        loss, grads = jax.value_and_grad(loss_of)(params, x, y)
        return jax.tree.map(lambda p, g: p - 0.05 * g, params, grads), loss

    x = np.random.default_rng(0).standard_normal((256, 16), np.float32)
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",))):
        rows = [np.split(array, processes)[rank] for array in (x, np.tanh(x[:, 0] - x[:, 1]))]
        batch = jax.make_array_from_process_local_data(jax.P("data"), rows)
        params = {"scale": jnp.ones(16), "w": jnp.zeros(16)}
        for _ in range(50):
            params, loss = step(params, *batch)
        print("loss", float(loss))


def launch(processes: int) -> float:
    with socket.socket() as probe:
        probe.bind(("localhost", 0))
        port = probe.getsockname()[1]
    commands = [
        [sys.executable, __file__, str(port), str(processes), str(k)] for k in range(processes)
    ]
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        printed = [worker.communicate(timeout=300)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    if any(worker.returncode for worker in workers):
        raise SystemExit("a worker failed")
    return float(printed[0].rpartition("loss")[2].split()[0])


if __name__ == "__main__":
    if len(sys.argv) > 1:
        train(*map(int, sys.argv[1:]))
    else:
        print(f"loss in two processes: {launch(2):.6f}, in one: {launch(1):.6f}")
