import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import taylorjax as tj
from taylorjax.program.derivatives import differentiable
from taylorjax.program.freezing import freeze

X = jax.ShapeDtypeStruct((), jnp.float64)


@jax.jit
def derivatives(fn, x):
    return fn(x), jax.grad(fn)(x), jax.grad(jax.grad(fn))(x)


def at_two(fn):
    return tuple(map(float, derivatives(differentiable(freeze(fn, X)), np.float64(2))))


def same_program(first, second):
    return differentiable(freeze(first, X)).program == differentiable(freeze(second, X)).program


@pytest.mark.parametrize("box", [float, np.float64, jnp.asarray, lambda a: np.full(1, a)])
def test_new_numbers_are_seen_and_keep_the_program(box):
    @dataclasses.dataclass
    class Loss:
        a: object

        def __call__(self, x):
            return jnp.sum(self.a * x**3)

    loss = Loss(box(1.0))
    assert at_two(loss) == (8, 12, 12)
    loss.a = box(3.0)
    assert at_two(loss) == (24, 36, 36)
    assert same_program(loss, Loss(box(7.0)))


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64])
def test_an_array_changed_in_place_is_seen(dtype):
    data = np.ones(3, dtype)

    def loss(x):
        return jnp.sum(x * data)

    assert at_two(loss)[0] == 6
    data[0] = 5
    assert at_two(loss)[0] == 14


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda x: jax.nn.softplus(x) + jax.nn.relu(x) + jax.scipy.special.xlogy(x, x),
        lambda: lambda x: jax.lax.scan(lambda c, a: (c * a, c), x, jnp.arange(3.0))[0],
        lambda: lambda x: jax.lax.cond(x > 0, lambda: x, lambda: -x) + jnp.zeros(3).at[1].add(x).max(),
        lambda: (
            lambda x: jnp.linalg.solve(x * jnp.eye(2), jnp.ones(2)).sum() + jnp.linalg.det(x * jnp.eye(4))
        ),
        lambda: lambda x: jax.checkpoint(lambda y: y * jax.random.normal(jax.random.key(0)))(x),
        lambda: lambda x: jax.scipy.stats.norm.logcdf(x) + jnp.sort(jnp.stack([x, -x]))[0],
    ],
)
def test_equal_functions_are_equal_programs(make):
    assert same_program(make(), make())
    np.testing.assert_allclose(at_two(make()), derivatives.__wrapped__(make(), np.float64(2)))


def test_constants_in_a_nested_jit_tell_programs_apart():
    def make(a):
        data = np.full(2, a)
        return jax.jit(lambda x: jnp.sum(data * x))

    assert [at_two(make(a))[0] for a in (1.0, 2.0)] == [4, 8]


def with_jvp(slope):
    fn = jax.custom_jvp(lambda x: x)
    fn.defjvp(lambda primals, tangents: (fn(*primals), slope(*primals) * tangents[0]))
    return fn


def with_vjp(slope):
    fn = jax.custom_vjp(lambda x: x)
    fn.defvjp(lambda x: (fn(x), x), lambda x, cotangent: (slope(x) * cotangent,))
    return fn


@pytest.mark.parametrize("with_rule", [with_jvp, with_vjp])
def test_derivative_rules_tell_programs_apart(with_rule):
    assert same_program(with_rule(jnp.sin), with_rule(jnp.sin))
    assert [at_two(with_rule(lambda x, a=a: a * x))[1] for a in (3.0, 4.0)] == [6, 8]
    second_order = [with_rule(with_rule(lambda x, a=a: a * x)) for a in (3.0, 4.0)]
    assert [at_two(fn)[2] for fn in second_order] == [6, 8]


def test_rules_that_fail_for_some_arguments_tell_programs_apart():
    def make(slope):
        def rule(primals, tangents):
            assert isinstance(tangents[1], jax.custom_derivatives.SymbolicZero)
            return primals[0], slope * tangents[0]

        fn = jax.custom_jvp(lambda x, fixed: x)
        fn.defjvp(rule, symbolic_zeros=True)
        return lambda x: fn(x, 1.0)

    assert [at_two(make(slope))[1] for slope in (3.0, 4.0)] == [3, 4]


def test_a_rule_of_the_users_for_a_function_of_jaxs():
    def make(slope):
        fn = jax.custom_jvp(jnp.exp)
        fn.defjvps(lambda tangent, *_: slope * tangent)
        return fn

    assert [at_two(make(slope))[1] for slope in (3.0, 4.0)] == [3, 4]


def test_rules_that_differ_only_for_a_closed_over_value():
    def slope(scale):
        shift = jax.custom_jvp(lambda a: a)
        shift.defjvps(lambda tangent, *_: scale * tangent)
        return jax.grad(lambda a: tj.minimize(lambda x: (x - shift(a)) ** 2, 0).theta)(1.0)

    assert [slope(3.0), slope(4.0)] == pytest.approx([3, 4])


def test_callbacks_tell_programs_apart():
    def make(a):
        return freeze(lambda x: jax.pure_callback(lambda y: a * y, X, x), X)

    call = jax.jit(lambda fn: fn(np.float64(1)))
    assert [call(make(a)) for a in (2.0, 3.0)] == [2, 3]


def test_closed_over_tracers_are_differentiated_and_batched():
    def slope(a):
        return derivatives(freeze(lambda x: a**2 * x, X), np.float64(2))[1]

    np.testing.assert_allclose(jax.vmap(jax.grad(slope))(jnp.array([1.0, 3.0])), [2, 6])


def test_pytrees_in_and_out():
    fn = freeze(lambda p, k: {"sum": p["a"] + p["b"], "k": k}, {"a": np.ones(2), "b": X}, np.int32(0))
    assert fn.output == {"sum": jax.ShapeDtypeStruct((2,), "float64"), "k": jax.ShapeDtypeStruct((), "int32")}
    batched = jax.vmap(fn)({"a": jnp.ones((3, 2)), "b": jnp.arange(3.0)}, jnp.zeros(3, "int32"))
    np.testing.assert_allclose(batched["sum"][:, 0], [1, 2, 3])


@pytest.mark.parametrize(
    ("fn", "advice"),
    [
        (lambda x: np.exp(x), r"jnp.exp\(x\) for np.exp"),
        (lambda x: math.exp(x), r"jnp.exp\(x\) for math.exp"),
        (lambda x: x if x > 0 else -x, "jnp.where"),
        (lambda x: max(x, 0), "jnp.maximum"),
        (lambda x: jnp.ones(2)[jnp.ones(2) > x].sum(), "mask"),
    ],
)
def test_untraceable_code_is_told_what_to_write(fn, advice):
    with pytest.raises(TypeError, match=advice):
        freeze(fn, X)
