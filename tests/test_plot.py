import io

import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot

import taylorjax as tj
from taylorjax import plot


def cubic(theta):
    return 2 - 3 * theta + 4 * theta**2 + 2 * theta**3


def lines(ax):
    ax.figure.canvas.draw()
    assert ax.get_xlabel()
    return {line.get_label(): line.get_xydata().T for line in ax.lines}


def test_approximations_are_the_notes():
    ax = pyplot.subplots()[1]
    assert plot.approximations(cubic, 1.0, -2, 1.5, ax=ax) is ax
    drawn = lines(ax)
    theta = drawn["loss"][0]
    np.testing.assert_allclose(drawn["loss"][1], cubic(theta))
    np.testing.assert_allclose(drawn["order 1"][1], 5 + 11 * (theta - 1))
    np.testing.assert_allclose(drawn["order 2"][1], 5 + 11 * (theta - 1) + 10 * (theta - 1) ** 2)


def test_a_path_and_its_convergence_show_the_trace():
    result = tj.minimize(cubic, 1.0, method=tj.GradientDescent(0.1), tol=0, max_steps=20, trace=True)
    trace = result.trace
    np.testing.assert_array_equal(lines(plot.path(cubic, result))["steps"], [trace.theta, trace.loss])
    np.testing.assert_array_equal(lines(plot.convergence(result, label="g"))["g"][1], abs(trace.gradient))
    np.testing.assert_array_equal(lines(plot.convergence(result, 1.5, "l"))["l"][1], trace.loss - 1.5)
    ran_off = tj.minimize(cubic, -2.0, method=tj.GradientDescent(0.1), max_steps=20, trace=True)
    assert -100 < plot.path(cubic, ran_off).get_xlim()[0] < -2
    with pytest.raises(ValueError, match="trace=True"):
        plot.convergence(tj.grid_search(cubic, -2, 1.5))


def test_contours_are_level_sets_and_are_drawn_once():
    def loss(theta):
        return theta["a"] ** 2 + 3 * (theta["b"] - 1) ** 2

    result = tj.minimize(loss, {"a": 2.0, "b": 0.0}, method=tj.GradientDescent(0.1), max_steps=30, trace=True)
    ax = plot.path(loss, result, label="again", ax=plot.path(loss, result))
    (contours,) = ax.collections
    a, b = contours.get_paths()[4].vertices.T
    np.testing.assert_allclose(loss({"a": a, "b": b}), contours.levels[4], rtol=0.01)
    np.testing.assert_array_equal(lines(ax)["again"], [result.trace.theta["a"], result.trace.theta["b"]])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("a", "b")


def test_a_sweep_by_status():
    def descend(nu, start):
        return tj.minimize(cubic, start, method=tj.GradientDescent(nu), max_steps=300)

    swept = tj.sweep(descend, start=[1, -3, 0], nu=[0.001, 0.05, 0.08, 0.2])
    drawn = lines(plot.sweep(swept, "nu"))
    assert sorted(drawn["converged"][0]) == [0.05, 0.05, 0.08, 0.08]
    assert [drawn[name][0].tolist() for name in ("max steps", "cycling")] == [[0.001] * 2, [0.2] * 2]
    assert drawn["max steps"][1].tolist() == drawn["cycling"][1].tolist() == [300] * 2
    (mesh,) = plot.sweep(swept, "nu", "start").collections
    assert (
        mesh.get_array().tolist()
        == np.where(swept.results.cycling, len(tj.Status), swept.results.status)[[1, 2, 0]].tolist()
    )
    assert plot.sweep(tj.sweep(lambda x: x, x=np.geomspace(1e-4, 1, 9))).get_xscale() == "log"
    with pytest.raises(ValueError, match="'mu' must be a grid"):
        plot.sweep(swept, "mu")


def test_forests_pictures_keep_users_text():
    x = np.random.default_rng(0).normal(size=(4, 3000))
    X = dict(zip([r"$\frac$", "a<b [m]", "cost in $", "unused"], x, strict=True))
    forest = tj.boost(tj.losses.squared_error, X, x.T @ [3, 1, 2, 0], rounds=6, max_depth=4, validation=0.2)
    ax = plot.importance(forest, top=3)
    assert [bar.get_width() for bar in ax.patches] == sorted(forest.importance().values())[1:]
    curves = plot.learning_curves(forest, label="_$1 or $2")
    np.testing.assert_array_equal(curves.lines[0].get_ydata(), forest.history["validation"])
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        for axes, texts in ((ax, [r"$\frac$", "a&lt;b [m]", "cost in $"]), (curves, ["_$1 or $2, train"])):
            axes.figure.savefig(svg := io.StringIO(), format="svg")
            assert all(f"{text}</text>" in svg.getvalue() for text in texts)


@pytest.mark.parametrize("starts", [(1.0, 9.0), ([1.0, 1.0], [-8.0, 6.0])])
def test_a_later_path_is_not_cropped(starts):
    def loss(theta):
        return (theta**2).sum()

    runs = [tj.minimize(loss, start, method=tj.GradientDescent(0.1), trace=True) for start in starts]
    ax = plot.path(loss, runs[1], label="later", ax=plot.path(loss, runs[0]))
    for name in "steps", "later":
        for values, (low, high) in zip(lines(ax)[name], (ax.get_xlim(), ax.get_ylim()), strict=True):
            assert low < values.min() and values.max() < high
    assert sum(artist.get_gid() == "loss" for artist in ax.get_children()) == 1
    assert plot.path(loss, runs[1], ax=plot.path(loss, runs[0], -2 + 0 * runs[0].theta, 2)).get_xlim() == (
        -2,
        2,
    )


def test_two_grids_of_plain_numbers_make_a_map():
    ax = plot.sweep(tj.sweep(lambda a, b: a - 10 * b, a=[3, 1, 2], b=[0, 1]))
    assert ax.collections[0].get_array().tolist() == [[1, -9], [2, -8], [3, -7]]
    assert (ax.get_xlabel(), ax.get_ylabel(), len(ax.figure.axes)) == ("a", "b", 2)


def test_profiles_and_contours_of_a_normal_sample():
    y = np.random.default_rng(0).normal(3, 2, 15)

    def loss(theta, y):
        return jnp.log(theta["$s$"]) + (y - theta["m"]) ** 2 / (2 * theta["$s$"] ** 2)

    fit = tj.fit(loss, {"m": 0, "$s$": 1}, y)
    drawn = lines(plot.profile(fit, "m"))
    m, deviance = drawn["profile"]
    np.testing.assert_allclose(deviance, 15 * np.log1p((m - y.mean()) ** 2 / y.var()), atol=1e-8)
    np.testing.assert_allclose(
        drawn["95% interval"][0], [end["m"] for end in fit.intervals(method="profile")]
    )
    ax = plot.contour(fit, "m", "$s$", levels=[0.9, 0.5])
    m, s = ax.collections[0].get_paths()[1].vertices.T
    rise = loss({"m": m[:, None], "$s$": s[:, None]}, y).sum(1) - fit.loss
    np.testing.assert_allclose(2 * rise, 4.60517, rtol=0.01)
    assert m.min() < y.mean() - 0.8 and m.max() > y.mean() + 0.8 and ax.get_ylabel() == r"\$s\$"
    with pytest.raises(ValueError, match="no parameter 'mean'"):
        plot.profile(fit, "mean")
