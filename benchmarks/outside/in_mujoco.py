"""MuJoCo's own `rollout`, which steps each scene in C on a pool of threads."""

from collections.abc import Callable

import mujoco
import numpy as np
from mujoco import rollout

from benchmarks import machine


def contender(
    model: mujoco.MjModel, velocities: np.ndarray, controls: np.ndarray
) -> Callable[[], np.ndarray]:
    """Returns the positions after each step. The pool and the results' memory are made once."""
    scenes, steps, _ = controls.shape
    pool = rollout.Rollout(nthread=machine.cores())
    models, data = [model] * scenes, [mujoco.MjData(model) for _ in range(machine.cores())]
    # A state is the time, the positions and the velocities.
    starts = np.hstack([np.zeros((scenes, 1)), np.tile(model.qpos0, (scenes, 1)), velocities])
    states = np.empty((scenes, steps, starts.shape[1]))

    def run() -> np.ndarray:
        pool.rollout(models, data, starts, controls, nstep=steps, state=states, skip_checks=True)
        return states[..., 1 : 1 + model.nq]

    return run
