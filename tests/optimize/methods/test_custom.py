"""A method of the user's own; and what the default method compiles."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import taylorjax as tj


@dataclasses.dataclass
class HeavyBall:
    rate: float

    def init(self, problem, theta):
        return jnp.zeros_like(theta)

    def step(self, problem, velocity, course):
        point = problem.expand(course.theta)
        velocity = 0.5 * velocity - self.rate * point.gradient
        return tj.Step(point, point.theta + velocity, velocity, nu=self.rate)


def bowl(theta):
    return (theta["a"] - 1) ** 2 + 3 * (theta["b"] + 2) ** 2


def fit(method, **options):
    return tj.minimize(bowl, {"a": 0, "b": 0}, method=method, lower={"b": -1}, **options)


def test_it_gets_bounds_a_trace_and_the_verdict():
    result = fit(HeavyBall(0.1), trace=True)
    assert result.success and result.theta["b"] == -1 and result.theta["a"] == pytest.approx(1, rel=1e-8)
    np.testing.assert_allclose(result.trace.theta["a"][:3], [0, 0.2, 0.46])
    lanes = jax.vmap(lambda rate: fit(HeavyBall(rate), max_steps=3000))(np.array([1e-5, 0.1, 1.5, 3]))
    assert lanes.status.tolist() == [1, 0, 1, 3] and lanes.cycling.tolist() == [False, False, True, False]
    assert "crawl" in lanes.message[0] and "cycle" in lanes.message[2]


def test_its_numbers_are_never_stale_and_do_not_compile(compilations):
    method = HeavyBall(0.1)
    assert fit(method, max_steps=1).theta["a"] == pytest.approx(0.2)
    method.rate = 0.05
    with compilations() as compiled:
        assert fit(method, max_steps=1).theta["a"] == pytest.approx(0.1)
    assert not compiled


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda point, memory: point.theta, "must return tj.Step"),
        (lambda point, memory: tj.Step(point, point.theta[0], memory), "flat, of shape"),
        (lambda point, memory: tj.Step(point, point.theta), "memory of the structure"),
    ],
)
def test_a_wrong_answer_is_named(answer, cause):
    method = HeavyBall(0.1)
    method.step = lambda problem, memory, course: answer(problem.expand(course.theta), memory)
    with pytest.raises((TypeError, ValueError), match=cause):
        fit(method)


def test_the_careful_parts_compile_only_when_needed(compilations):
    def wells(theta):
        return jnp.sum((theta**2 - 1.5) ** 2)

    with compilations() as easy:
        assert tj.minimize(wells, [1, 2, 3]).success
    with compilations() as from_a_saddle:
        assert tj.minimize(wells, [0, 2, 3]).success
    assert len(easy) == 1 and len(from_a_saddle) >= 2


@pytest.mark.parametrize("method", [tj.Newton(), tj.NewtonCG(), tj.LBFGS()], ids=str)
def test_messages_do_not_advise_the_method_in_use(method):
    results = [
        tj.minimize(
            lambda x, c: c[0] * jnp.cosh(x) + c[1] * x + c[2] * jnp.where(x > 1, x, 4 - x),
            5.3,
            (c,),
            method,
            max_steps=steps,
        )
        for c, steps in [([1, 0, 0], 1), ([0, 0, 0], 999), ([0.1, 0, 1], 999)]
    ]
    assert not any(result.success for result in results) and len({result.message for result in results}) == 3
    assert not any(word in result.message for result in results for word in ("Newton", "LBFGS", "step size"))
