"""Losses that call LAPACK finish where we run several programs at once. A fresh process turns a hang into a failure."""


def test_lanes_searches_and_folds_of_a_loss_that_factorises_matrices_finish(run_script):
    printed = run_script("""
        import jax, jax.numpy as jnp, numpy as np
        from jax.scipy.stats import multivariate_normal
        import taylorjax as tj

        random, x = np.random.default_rng(0), np.linspace(0, 5, 50)
        kernel = np.exp(-((x[:, None] - x) ** 2)) + 0.1 * np.eye(50)
        Y = random.multivariate_normal(np.zeros(50), kernel, 64)
        variances = np.sum(Y * np.linalg.solve(kernel, Y.T).T, axis=1) / 50

        def process(log_variance, y):
            return -multivariate_normal.logpdf(y, np.zeros(50), jnp.exp(log_variance) * kernel)

        fitted = jax.vmap(lambda y: tj.minimize(process, 0.0, (y,)).theta)(Y)
        np.testing.assert_allclose(np.exp(fitted), variances, rtol=1e-6)
        swept = tj.sweep(lambda at: process(at, Y[0]), at=(grid := np.linspace(-1, 1, 4001))).results
        np.testing.assert_allclose(grid[np.argmin(swept)], fitted[0], atol=1e-3)

        def correlated(y, F):
            return -multivariate_normal.logpdf(y, jnp.full(8, F), jnp.eye(8) + 0.01 * jnp.tanh(F))

        X = random.normal(size=(3000, 3))
        forest = tj.boost(correlated, X, X[:, :1] + random.normal(size=(3000, 8)), learning_rate=0.2)
        print(np.std(forest.predict(X) - X[:, 0]))
    """)
    assert float(printed) < 0.2
