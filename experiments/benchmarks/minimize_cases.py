"""The optimiser's timed problems. Each case gives, for taylorjax and its peers, a call that returns the loss
reached (one for each lane or problem), so that times are compared only at equal answers."""

import functools

import jax
import jax.numpy as jnp
import nist
import numpy as np
import optax
import scipy.optimize

import taylorjax as tj


def logistic_loss(beta, X, y):
    score = X @ beta
    return jnp.sum(jax.nn.softplus(score) - y * score)


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def _ours(loss, start, *args, **options):
    return tj.minimize(loss, start, args, **options).loss


@functools.cache  # optimistix compiles again for every new function object
def _with_packed_args(loss):
    return lambda x, args: loss(x, *args)


def _optimistix(loss, start, *args):
    import optimistix as optx

    solver = optx.BFGS(rtol=1e-8, atol=1e-8)
    found = optx.minimise(_with_packed_args(loss), solver, start, args, max_steps=1000, throw=False)
    return found.state.f_info.f


def _optax(loss, start, *args, gtol=1e-5, max_steps=1000):
    fn, optimizer = lambda x: loss(x, *args), optax.lbfgs()

    def step(carry):
        x, state = carry
        value, gradient = optax.value_and_grad_from_state(fn)(x, state=state)
        updates, state = optimizer.update(gradient, state, x, value=value, grad=gradient, value_fn=fn)
        return x + updates, state

    def unfinished(carry):
        count, gradient = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (count == 0) | ((count < max_steps) & (jnp.max(jnp.abs(gradient)) > gtol))

    return fn(jax.lax.while_loop(unfinished, step, (start, optimizer.init(start)))[0])


JAX_SOLVERS = {"taylorjax": _ours, "optimistix BFGS": _optimistix, "optax L-BFGS": _optax}


def _scipy(loss, start, args, method, **options):
    value_and_gradient = jax.jit(jax.value_and_grad(loss))
    hessian = jax.jit(jax.hessian(loss))
    product = jax.jit(lambda x, v, *args: jax.jvp(lambda x: jax.grad(loss)(x, *args), (x,), (v,))[1])

    def solve():
        data = jax.device_put(args)
        second = {
            "trust-exact": {"hess": lambda x: np.asarray(hessian(x, *data))},
            "trust-krylov": {"hessp": lambda x, v: np.array(product(x, v, *data))},
        }.get(method, {})
        first = lambda x: tuple(map(np.array, value_and_gradient(x, *data)))  # noqa: E731
        return scipy.optimize.minimize(first, start, jac=True, method=method, options=options, **second).fun

    return solve


def _lanes(loss, *batch):
    """The peers are fastest under `jit`. Outside it, our lanes share the cores."""
    batch = jax.device_put(batch)
    lanes = {name: jax.vmap(functools.partial(solve, loss)) for name, solve in JAX_SOLVERS.items()}
    calls = {name: jax.jit(each) for name, each in lanes.items()} | {"taylorjax, no jit": lanes["taylorjax"]}
    return {name: functools.partial(each, *batch) for name, each in calls.items()}


def small_fits(lanes=2000):
    """Logistic regressions of 200 rows by 5 columns, each on its own data."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(lanes, 200, 5))
    score = np.einsum("lrc,lc->lr", X, 0.7 * rng.normal(size=(lanes, 5)))
    return _lanes(logistic_loss, np.zeros((lanes, 5)), X, 1.0 * (rng.logistic(size=score.shape) < score))


def many_starts(lanes=20_000, size=2):
    """Rosenbrock's function from random starts."""
    starts = np.random.default_rng(0).uniform(-2, 2, size=(lanes, size))
    quasi_newton = jax.jit(jax.vmap(lambda x: _ours(rosenbrock, x, method=tj.LBFGS())))
    return _lanes(rosenbrock, starts) | {"taylorjax LBFGS": functools.partial(quasi_newton, starts)}


def bounded_starts(lanes=5000):
    """The same in five parameters, in a box that cuts the minimum off. No peer here takes bounds under vmap."""
    starts = np.random.default_rng(0).uniform(-2, 2, size=(lanes, 5))
    return {
        "taylorjax": functools.partial(
            jax.jit(jax.vmap(lambda x: _ours(rosenbrock, x, lower=-2, upper=0.8))), starts
        )
    }


def curve_fits(lanes=5000):
    """Exponential decays of 30 points by least squares, each on its own data."""
    import optimistix as optx

    x, start = np.linspace(0, 4, 30), jnp.array([1, 0.5])
    data = jnp.asarray(2 * np.exp(-x) + 0.05 * np.random.default_rng(0).normal(size=(lanes, 30)))

    def residuals(b, y):
        return b[0] * jnp.exp(-b[1] * x) - y

    def theirs(y):
        found = optx.least_squares(residuals, optx.LevenbergMarquardt(1e-8, 1e-8), start, y, throw=False)
        return jnp.sum(residuals(found.value, y) ** 2) / 2

    solvers = {"taylorjax": lambda y: tj.least_squares(residuals, start, (y,)).loss, "optimistix LM": theirs}
    return {name: functools.partial(jax.jit(jax.vmap(solve)), data) for name, solve in solvers.items()}


def large_fit(rows=100_000, columns=100):
    """One logistic regression on correlated columns whose scales span four decades, from NumPy arrays."""
    from sklearn.linear_model import LogisticRegression

    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns)) + 0.5 * rng.normal(size=(rows, 1))
    y = 1.0 * (rng.logistic(size=rows) < X @ rng.normal(size=columns) * 1.5 / columns**0.5)
    X *= np.logspace(-2, 2, columns)

    def scikit_learn():
        model = LogisticRegression(C=np.inf, solver="newton-cholesky", fit_intercept=False, tol=1e-8)
        score = X @ model.fit(X, y).coef_[0]
        return np.sum(np.logaddexp(0, score) - y * score)

    return {
        "taylorjax": lambda: _ours(logistic_loss, np.zeros(columns), X, y),
        "scikit-learn newton-cholesky": scikit_learn,
        "scipy trust-exact": _scipy(logistic_loss, np.zeros(columns), (X, y), "trust-exact", gtol=1e-2),
    }


def small_problem():
    """Rosenbrock's function from (−1.2, 1), under jit."""
    start = np.array([-1.2, 1.0])
    rosen = functools.partial(
        scipy.optimize.minimize, scipy.optimize.rosen, start, jac=scipy.optimize.rosen_der
    )
    return {
        "taylorjax": functools.partial(jax.jit(lambda x: _ours(rosenbrock, x)), start),
        "scipy L-BFGS-B": lambda: rosen(method="L-BFGS-B").fun,
        "scipy trust-exact": lambda: rosen(method="trust-exact", hess=scipy.optimize.rosen_hess).fun,
    }


def plain_call():
    """The same problem with no jit around it: a first call compiles, and a repeat traces the loss."""
    start = np.array([-1.2, 1.0])
    return {
        "taylorjax": lambda: _ours(rosenbrock, start),
        "optimistix BFGS": lambda: _optimistix(rosenbrock, jnp.asarray(start)),
    }


def nist_fits(folder):
    """NIST's 54 runs under jit; scipy has JAX's Jacobians and the tolerances at which it gets 6 digits."""
    problems = [nist.read(folder, name) for name in nist.MODELS]
    ours = [jax.jit(lambda start, p=p: tj.least_squares(p.residuals, start).theta) for p in problems]
    theirs = [lambda s, solve=nist.scipy_solver(p, **nist.TIGHT): solve(s)[0] for p in problems]  # noqa: B008

    def errors(solvers):
        pairs = zip(problems, solvers, strict=True)
        return np.array(
            [nist.digits(solve(s), p.certified) < 6 for p, solve in pairs for s in p.starts], float
        )

    return {"taylorjax": lambda: errors(ours), "scipy": lambda: errors(theirs)}


def many_parameters(size=100_000, decades=1):
    """Robust smoothing of a noisy signal, in parameters whose units differ by up to 10**decades."""
    rng = np.random.default_rng(0)
    y = np.sin(np.linspace(0, 200, size)) + 0.3 * rng.standard_t(3, size)
    args, start = (y, 10 ** rng.uniform(-decades / 2, decades / 2, size)), np.zeros(size)

    def loss(theta, y, units):
        signal = theta * units
        return jnp.sum(jnp.sqrt(1 + (signal - y) ** 2)) + 50 * jnp.sum(jnp.diff(signal) ** 2)

    return {
        "taylorjax": lambda: _ours(loss, start, *args, method=tj.NewtonCG()),
        "scipy trust-krylov": _scipy(loss, start, args, "trust-krylov", gtol=1e-1),
        "scipy L-BFGS-B": _scipy(loss, start, args, "L-BFGS-B", ftol=1e-10),
        "optax L-BFGS": functools.partial(
            jax.jit(functools.partial(_optax, loss, gtol=1e-2, max_steps=15_000)), start, *args
        ),
    }
