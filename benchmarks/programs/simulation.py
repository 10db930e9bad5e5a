"""Robots, games, differential equations and particles. The libraries are not edited."""

import importlib.resources

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.programs import keys, normal, program


def mlp_weights(*sizes):
    pairs = enumerate(zip(sizes, sizes[1:]))
    return [(normal(k, m, n) / m**0.5, jnp.zeros(n)) for k, (m, n) in pairs]


def mlp(weights, x):
    for w, b in weights[:-1]:
        x = jnp.tanh(x @ w + b)
    return x @ weights[-1][0] + weights[-1][1]


# MuJoCo MJX

CARTPOLE = """
<mujoco><option timestep="0.01"><flag contact="disable"/></option><worldbody>
  <body><joint name="x" type="slide" axis="1 0 0" damping=".05"/><geom type="box" size=".2 .1 .1"/>
    <body><joint axis="0 1 0" damping=".01"/><geom type="capsule" fromto="0 0 0 0 0 1" size=".04"/>
  </body></body></worldbody><actuator><motor joint="x" gear="50"/></actuator></mujoco>"""

HOPPER = """
<mujoco><option timestep="0.004" iterations="4" ls_iterations="8"/>
  <default><joint axis="0 1 0" armature="1" damping="1"/>
    <geom type="capsule" size=".05" contype="1" conaffinity="0"/><motor gear="100"/></default>
  <worldbody><geom type="plane" size="9 9 1" conaffinity="1"/>
  <body pos="0 0 1.15"><joint type="slide" axis="1 0 0" armature="0" damping="0"/>
    <joint type="slide" axis="0 0 1" armature="0" damping="0"/><joint armature="0" damping="0"/>
    <geom fromto="0 0 .2 0 0 -.2"/>
    <body pos="0 0 -.2"><joint name="hip" range="-120 10"/><geom fromto="0 0 0 0 0 -.45"/>
      <body pos="0 0 -.45"><joint name="knee" range="-10 120"/><geom fromto="0 0 0 0 0 -.44"/>
        <body pos="0 0 -.44"><joint name="ankle" range="-45 45"/><geom fromto="-.1 0 0 .25 0 0"/>
  </body></body></body></body></worldbody>
  <actuator><motor joint="hip"/><motor joint="knee"/><motor joint="ankle"/></actuator></mujoco>"""


def mujoco_model(name):
    import mujoco

    if name == "humanoid":
        path = importlib.resources.files("mujoco.mjx") / "test_data/humanoid/humanoid.xml"
        return mujoco.MjModel.from_xml_path(str(path))
    return mujoco.MjModel.from_xml_string({"cartpole": CARTPOLE, "hopper": HOPPER}[name])


def _mjx_rollout(model, steps, envs=256):
    from mujoco import mjx

    on_device, blank = mjx.put_model(model), mjx.make_data(model)

    def rollout(qvel, controls):
        def step(data, ctrl):
            data = mjx.step(on_device, data.replace(ctrl=ctrl))
            return data, data.qpos

        return lax.scan(step, blank.replace(qvel=qvel), controls)[1]

    return rollout, (0.1 * normal(0, envs, model.nv), 0.3 * normal(1, envs, steps, model.nu)), 0


@program
def mjx_cartpole():
    return _mjx_rollout(mujoco_model("cartpole"), 100)


@program
def mjx_hopper():
    return _mjx_rollout(mujoco_model("hopper"), 50)


@program
def mjx_hopper_grad():
    """With one Newton iteration MJX has no while loop, so plain JAX can differentiate it."""
    model = mujoco_model("hopper")
    model.opt.iterations = 1
    rollout, args, axes = _mjx_rollout(model, 32)
    return jax.grad(lambda v, us: (rollout(v, us) ** 2).mean(), 1), args, axes


@program
def mjx_humanoid():
    return _mjx_rollout(mujoco_model("humanoid"), 32)


# Reinforcement learning


def _gymnax_rollout(name, width, envs=256, steps=200):
    import gymnax

    env, params = gymnax.make(name)
    size = int(np.prod(env.observation_space(params).shape))
    weights = mlp_weights(size, width, width, env.num_actions) if width else None

    def rollout(weights, key):
        def step(carry, key):
            obs, state = carry
            act, move = jax.random.split(key)
            logits = mlp(weights, obs.ravel()) if width else jnp.zeros(env.num_actions)
            action = jax.random.categorical(act, logits)
            obs, state, reward, *ends = env.step(move, state, action, params)
            return (obs, state), (action, reward, ends[0])

        first, rest = jax.random.split(key)
        return lax.scan(step, env.reset(first, params), jax.random.split(rest, steps))[1]

    return rollout, (weights, keys(envs)), (None, 0)


@program
def gymnax_cartpole_random():
    return _gymnax_rollout("CartPole-v1", 0)


@program
def gymnax_cartpole_mlp64():
    return _gymnax_rollout("CartPole-v1", 64)


@program
def gymnax_breakout_random():
    return _gymnax_rollout("Breakout-MinAtar", 0)


@program
def ppo_train(envs=16, steps=128, updates=8, epochs=4, minibatches=4):
    """A whole PPO run on CartPole in one function: rollouts, advantages, shuffles and Adam."""
    import gymnax
    import optax

    env, params = gymnax.make("CartPole-v1")
    optimiser = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(2.5e-4, eps=1e-5))
    env_step = jax.vmap(lambda k, s, a: env.step(k, s, a, params))

    def heads(nets, obs):
        return jax.nn.log_softmax(mlp(nets[0], obs)), mlp(nets[1], obs)[..., 0]

    def picked(logp, action):
        return jnp.take_along_axis(logp, action[:, None], 1)[:, 0]

    def loss(nets, obs, action, old, advantage, target):
        logp, value = heads(nets, obs)
        ratio = jnp.exp(picked(logp, action) - old)
        a = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = jnp.minimum(ratio * a, jnp.clip(ratio, 0.8, 1.2) * a).mean()
        entropy = -(jnp.exp(logp) * logp).sum(-1).mean()
        return 0.25 * ((value - target) ** 2).mean() - gain - 0.01 * entropy

    def update(carry, key):
        nets, opt, obs, state = carry

        def act(carry, key):
            obs, state = carry
            choose, move = jax.random.split(key)
            logp, value = heads(nets, obs)
            action = jax.random.categorical(choose, logp)
            new, state, reward, *ends = env_step(jax.random.split(move, envs), state, action)
            return (new, state), (obs, action, picked(logp, action), value, reward, ends[0])

        def back(carry, x):
            (total, later), (value, reward, done) = carry, x
            total = reward + 0.99 * (1 - done) * (later + 0.95 * total) - value
            return (total, value), total

        def descend(carry, batch):
            nets, opt = carry
            change, opt = optimiser.update(jax.grad(loss)(nets, *batch), opt, nets)
            return (optax.apply_updates(nets, change), opt), None

        def epoch(carry, key):
            order = jax.random.permutation(key, envs * steps).reshape(minibatches, -1)
            return lax.scan(descend, carry, [x[order] for x in data])

        play, shuffle = jax.random.split(key)
        (obs, state), seen = lax.scan(act, (obs, state), jax.random.split(play, steps))
        last = (jnp.zeros(envs), heads(nets, obs)[1])
        advantage = lax.scan(back, last, seen[3:], reverse=True)[1]
        data = [x.reshape(-1, *x.shape[2:]) for x in (*seen[:3], advantage, advantage + seen[3])]
        nets, opt = lax.scan(epoch, (nets, opt), jax.random.split(shuffle, epochs))[0]
        return (nets, opt, obs, state), seen[3].mean()

    def train(nets, key):
        first, rest = jax.random.split(key)
        start = jax.vmap(lambda k: env.reset(k, params))(jax.random.split(first, envs))
        carry = (nets, optimiser.init(nets), *start)
        return lax.scan(update, carry, jax.random.split(rest, updates))[1]

    return train, ([mlp_weights(4, 64, 64, 2), mlp_weights(4, 64, 64, 1)], jax.random.key(0)), None


def _brax_rollout(name, backend, steps=32):
    """Brax 0.14.2 does not load models under MuJoCo 4.2; use 3.3.7."""
    from brax import envs

    env = envs.get_environment(name, backend=backend)
    start = jax.jit(env.reset)(jax.random.key(0))

    def rollout(actions):
        def step(state, action):
            state = env.step(state, action)
            return state, state.obs

        return lax.scan(step, start, actions)[1]

    return rollout, (0.2 * normal(0, 256, steps, env.action_size),), 0


@program
def brax_ant_positional():
    return _brax_rollout("ant", "positional")


def _pgx_playout(name, steps):
    import pgx

    env = pgx.make(name)

    def playout(key):
        def move(state, key):
            action = jax.random.categorical(key, jnp.where(state.legal_action_mask, 0.0, -1e9))
            state = env.step(state, action, key)
            return state, (action, state.rewards)

        return lax.scan(move, env.init(key), jax.random.split(key, steps))[1]

    return playout, (keys(256),), 0


@program
def pgx_connect_four():
    return _pgx_playout("connect_four", 42)


@program
def pgx_othello():
    return _pgx_playout("othello", 64)


# Differential equations


@program(x64=True)
def diffrax_robertson():
    """Stiff kinetics with Kvaerno5. It wants float64."""
    import diffrax as dx

    def field(t, y, k):
        a, b, c = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
        return jnp.stack([c - a, a - b - c, b])

    def solve(k):
        control = dx.PIDController(rtol=1e-6, atol=1e-8)
        start = jnp.array([1.0, 0, 0])
        term = dx.ODETerm(field)
        return dx.diffeqsolve(
            term, dx.Kvaerno5(), 0, 100, 2e-4, start, k, stepsize_controller=control
        ).ys

    return solve, (jnp.array([0.04, 3e7, 1e4]) * jnp.exp(0.2 * normal(0, 256, 3)),), 0


def _neural_ode(width):
    import diffrax as dx

    def solve(weights, y0):
        term, at = dx.ODETerm(lambda t, y, w: mlp(w, y)), dx.SaveAt(ts=jnp.linspace(0, 5, 20))
        control = dx.PIDController(rtol=1e-4, atol=1e-6)
        return dx.diffeqsolve(
            term, dx.Tsit5(), 0, 5, 0.1, y0, weights, saveat=at, stepsize_controller=control
        ).ys

    return solve, (mlp_weights(2, width, width, 2), normal(9, 256, 2)), (None, 0)


@program
def diffrax_node64():
    return _neural_ode(64)


@program
def optimistix_lm():
    import optimistix as optx

    t = jnp.linspace(0, 4, 50)

    def curve(p):
        return p[0] * jnp.exp(-p[1] * t) * jnp.cos(p[2] * t) + p[3]

    def fit(ys):
        solver = optx.LevenbergMarquardt(rtol=1e-4, atol=1e-4)
        return optx.least_squares(lambda p, ys: curve(p) - ys, solver, guess, ys, throw=False).value

    guess = jnp.array([2.0, 0.5, 3.0, 0.2])
    ys = jax.vmap(curve)(guess * (1 + 0.1 * normal(0, 1000, 4))) + 0.02 * normal(1, 1000, 50)
    return fit, (ys,), 0


# One large item


@program
def lennard_jones(side=10, neighbours=64, steps=50):
    """Velocity Verlet for 1,000 atoms, with forces by `grad` over a fixed neighbour list."""
    box = 1.1 * side
    x = np.indices((side,) * 3).reshape(3, -1).T * 1.1 + 0.02 * np.asarray(normal(0, side**3, 3))
    gaps = (x[:, None] - x + box / 2) % box - box / 2
    near = np.argsort((gaps**2).sum(-1), 1)[:, 1 : neighbours + 1]

    def energy(x, near):
        d = x[:, None] - x[near]
        r2 = ((d - box * jnp.round(d / box)) ** 2).sum(-1)
        return 2 * jnp.where(r2 < 6.25, r2**-6 - r2**-3, 0).sum()

    def simulate(x, v, near):
        def step(state, _):
            x, v, force = state
            v = v + 0.001 * force
            x = x + 0.002 * v
            force = -jax.grad(energy)(x, near)
            return (x, v + 0.001 * force, force), None

        return lax.scan(step, (x, v, jnp.zeros_like(x)), length=steps)[0][0]

    return simulate, (jnp.asarray(x, float), normal(1, side**3, 3), jnp.asarray(near)), None


def _wave(laplacian, n=256, steps=200):
    def misfit(speed, u):
        def step(state, _):
            u, before = state
            return (2 * u - before + speed * laplacian(u), u), None

        return (lax.scan(step, (u, u), length=steps)[0][0] ** 2).mean()

    return misfit, (0.2 + 0.01 * normal(0, n, n), normal(1, n, n)), None


@program
def wave_roll():
    misfit, args, _ = _wave(
        lambda u: sum(jnp.roll(u, s, a) for s in (1, -1) for a in (0, 1)) - 4 * u
    )
    return jax.grad(misfit), args, None


def _sinkhorn(problems, points):
    from ott.geometry import pointcloud
    from ott.solvers import linear

    def cost(x, y):
        return linear.solve(
            pointcloud.PointCloud(x, y, epsilon=0.1), max_iterations=200
        ).reg_ot_cost

    x, y = normal(0, problems, points, 2), normal(1, problems, points, 2)
    return (cost, (x, y), 0) if problems > 1 else (cost, (x[0], y[0]), None)


@program
def ott_many():
    return _sinkhorn(256, 32)


# Control


def _cartpole(x, u):
    s, c = jnp.sin(x[1]), jnp.cos(x[1])
    a = (u[0] + 0.1 * s * (0.5 * x[3] ** 2 - 9.81 * c)) / (1 + 0.1 * s * s)
    return x + 0.02 * jnp.stack([x[2], x[3], a, (9.81 * s - a * c) / 0.5])


@program
def mppi(samples=1024, horizon=25):
    """One step of a sampling controller, with its vmap inside."""

    def plan(x0, us, key):
        def cost(us):
            return lax.scan(lambda x, u: (_cartpole(x, u), x @ x + 0.1 * u @ u), x0, us)[1].sum()

        tries = us + jax.random.normal(key, (samples, *us.shape))
        return jnp.tensordot(jax.nn.softmax(-jax.vmap(cost)(tries)), tries, 1)

    return plan, (0.1 * normal(0, 4), jnp.zeros((horizon, 1)), jax.random.key(0)), None
