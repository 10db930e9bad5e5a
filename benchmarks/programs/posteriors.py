"""Small posteriors in NumPyro, on synthetic data of the usual sizes. Each gives a model and its
data."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import lax
from jax.flatten_util import ravel_pytree
from numpyro import sample
from numpyro.infer.util import initialize_model

from benchmarks.programs import keys, program


def eight_schools():
    """Non-centred, 10 parameters."""
    y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    sigma = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

    def model():
        mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
        z = sample("z", dist.Normal().expand([8]))
        sample("y", dist.Normal(mu + tau * z, sigma), obs=y)

    return model, dict(y=y, sigma=sigma)


def radon(n=919, groups=85):
    """Varying intercepts: a gather by group, and so a scatter-add in the gradient."""
    rng = np.random.default_rng(0)
    county = np.sort(rng.choice(groups, n, p=rng.dirichlet(np.ones(groups))))
    floor = (rng.random(n) < 0.17).astype(float)
    y = rng.normal(1.5, 0.33, groups)[county] - 0.7 * floor + rng.normal(0, 0.75, n)

    def model():
        mu, tau = sample("mu", dist.Normal(0, 10)), sample("tau", dist.HalfNormal(1))
        beta, sigma = sample("beta", dist.Normal(0, 10)), sample("sigma", dist.HalfNormal(1))
        alpha = mu + tau * sample("z", dist.Normal().expand([groups]))
        sample("y", dist.Normal(alpha[county] + beta * floor, sigma), obs=y)

    return model, dict(county=county, floor=floor, y=y)


def logistic(n=1000, d=25):
    """The size of the German credit data."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, d))
    y = (x @ rng.normal(0, 0.4, d) + rng.logistic(size=n) > 0).astype(int)

    def model():
        beta = sample("beta", dist.Normal().expand([d]))
        sample("y", dist.Bernoulli(logits=jnp.dot(x, beta)), obs=y)

    return model, dict(x=x, y=y)


def garch(n=200):
    """GARCH(1, 1), 4 parameters."""
    rng = np.random.default_rng(0)
    y, variance = np.zeros(n), 0.25
    for t in range(n):
        y[t] = 5 + np.sqrt(variance) * rng.normal()
        variance = 1.5 + 0.5 * (y[t] - 5) ** 2 + 0.3 * variance

    def model():
        mu, a0 = sample("mu", dist.Normal(0, 10)), sample("a0", dist.HalfNormal(5))
        a1 = sample("a1", dist.Uniform(0, 1))
        b1 = (1 - a1) * sample("share", dist.Uniform(0, 1))
        step = lambda v, y: (a0 + a1 * (y - mu) ** 2 + b1 * v, v)
        sample("y", dist.Normal(mu, jnp.sqrt(lax.scan(step, 0.25, y)[1])), obs=y)

    return model, dict(y=y)


def hmm(n=500, k=3):
    """Gaussian hidden Markov model, with the states summed out by the forward algorithm."""
    rng = np.random.default_rng(0)
    states = np.cumsum((rng.random(n) < 0.1) * rng.integers(1, k, n)) % k
    y = 3.0 * states + rng.normal(size=n)

    def model():
        log_move = jnp.log(sample("move", dist.Dirichlet(jnp.ones(k)).expand([k])))
        ordered = dist.transforms.OrderedTransform()
        mu = sample("mu", dist.TransformedDistribution(dist.Normal(0, 2).expand([k]), ordered))
        emit = dist.Normal(mu, sample("sigma", dist.HalfNormal(2))).log_prob(y[:, None])
        step = lambda a, e: (jax.nn.logsumexp(a[:, None] + log_move, 0) + e, None)
        numpyro.factor("y", jax.nn.logsumexp(lax.scan(step, emit[0], emit[1:])[0]))

    return model, dict(y=y)


def gp(n=50):
    """Gaussian process regression: one Cholesky factor of n x n."""
    rng = np.random.default_rng(0)
    x = np.linspace(-5, 5, n)
    y = np.sin(x) + 0.3 * rng.normal(size=n)

    def model():
        rho, alpha = sample("rho", dist.LogNormal(0, 1)), sample("alpha", dist.HalfNormal(2))
        sigma = sample("sigma", dist.HalfNormal(1))
        cov = alpha**2 * jnp.exp(-0.5 * ((x[:, None] - x) / rho) ** 2) + sigma**2 * jnp.eye(n)
        sample("y", dist.MultivariateNormal(jnp.zeros(n), cov), obs=y)

    return model, dict(x=x, y=y)


def mixture(n=1000):
    """Two Gaussian components with ordered means."""
    rng = np.random.default_rng(0)
    y = np.where(rng.random(n) < 0.6, -2.75, 2.75) + rng.normal(size=n)

    def model():
        ordered = dist.transforms.OrderedTransform()
        mu = sample("mu", dist.TransformedDistribution(dist.Normal(0, 2).expand([2]), ordered))
        sigma, w = sample("sigma", dist.HalfNormal(2).expand([2])), sample("w", dist.Beta(5, 5))
        weights = dist.Categorical(jnp.stack([w, 1 - w]))
        sample("y", dist.MixtureSameFamily(weights, dist.Normal(mu, sigma)), obs=y)

    return model, dict(y=y)


def leapfrog(posterior, steps=200):
    """What a sampler spends its time on, with a fixed amount of work: gradients of one density, in
    a loop."""
    start = numpyro.infer.init_to_median
    info = initialize_model(
        jax.random.key(0), posterior()[0], init_strategy=start, validate_grad=False
    )
    point, unravel = ravel_pytree(info.param_info.z)
    slope = jax.value_and_grad(lambda q: info.potential_fn(unravel(q)))

    def step(state, _):
        q, p = state
        energy, g = slope(q)
        p = p - 1e-4 * g
        return (q + 1e-4 * p, p), energy

    return lambda q, p: lax.scan(step, (q, p), length=steps), (point, jnp.ones_like(point)), None


def sampled(*posteriors):
    for posterior in posteriors:
        program(x64=True, name=posterior.__name__)(partial(leapfrog, posterior))


sampled(eight_schools, radon, logistic, garch, hmm, gp, mixture)


def bootstrap(method="newton", n=200, d=5):
    """One bootstrap replicate of a logistic regression: f(key) -> coefficients. Map it over
    keys."""
    data = logistic(n, d)[1]
    x, y = jnp.asarray(data["x"]), jnp.asarray(data["y"])

    def fit(key):
        counts = jnp.zeros(n).at[jax.random.randint(key, (n,), 0, n)].add(1)
        loss = lambda b: jnp.mean(counts * (jnp.logaddexp(0, x @ b) - y * (x @ b)))
        start = jnp.zeros(d)
        if method == "newton":
            step = lambda _, b: b - jnp.linalg.solve(jax.hessian(loss)(b), jax.grad(loss)(b))
            return lax.fori_loop(0, 6, step, start)
        if method == "optimistix":
            import optimistix

            solver = optimistix.BFGS(rtol=1e-4, atol=1e-4)
            return optimistix.minimise(lambda b, _: loss(b), solver, start, throw=False).value
        import optax

        lbfgs, value_and_grad = optax.lbfgs(), optax.value_and_grad_from_state(loss)

        def step(carry):
            b, state, i, _ = carry
            value, grad = value_and_grad(b, state=state)
            update, state = lbfgs.update(grad, state, b, value=value, grad=grad, value_fn=loss)
            return b + update, state, i + 1, jnp.linalg.norm(grad)

        going = lambda carry: (carry[2] < 50) & (carry[3] > 1e-3)
        return lax.while_loop(going, step, (start, lbfgs.init(start), 0, jnp.inf))[0]

    return fit


@program
def bootstrap_newton():
    return bootstrap("newton"), (keys(1000),), 0


@program
def bootstrap_lbfgs():
    return bootstrap("optax"), (keys(1000),), 0
