"""Memory that follows the job, and no hangs."""

import pytest


def test_old_programs_are_let_go(run_script):
    printed = run_script(
        """
        import functools, numpy as np, taylorjax as tj
        from taylorjax.boosting.train import compiled
        compiled._program = functools.lru_cache(4)(compiled._program.__wrapped__)
        for widths in range(1, 6), range(6, 12):
            for width in widths:
                tj.boost(tj.losses.squared_error, np.random.rand(99, width), np.arange(99), rounds=1, max_depth=2)
            print(len(open("/proc/self/maps").readlines()))
        """
    )
    before, after = map(int, printed.split())
    assert after - before < 100


def test_deep_or_wide_trees_on_small_tables_take_little_memory(run_script):
    printed = run_script(
        """
        import re, numpy as np, taylorjax as tj
        for shape, depth in ((400, 60), 14), ((60, 15_000), 6):
            X = np.random.default_rng(0).normal(size=shape)
            forest = tj.boost(tj.losses.squared_error, X, X[:, 7], rounds=2, max_depth=depth)
            print(forest.to_frame()["feature"][0])
        print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        """
    )
    assert printed.split()[:2] == ["x7", "x7"] and int(printed.split()[2]) < 1_200_000


@pytest.mark.parametrize(
    "work",
    ["tj.minimize(lambda x: (x - 1) ** 2, 0.0)", "tj.boost(tj.losses.poisson, [1, 2], [1, 2], rounds=1)"],
)
def test_a_child_that_was_forked_after_jax_started_is_told_to_spawn(work, run_script):
    printed = run_script(
        f"""
        import multiprocessing, jax.numpy as jnp, taylorjax as tj
        def work():
            try:
                print({work} is not None, flush=True)
            except RuntimeError as error:
                print("spawn" * ("spawn" in str(error)), flush=True)
        for _ in range(2):
            child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
            child.start(), child.join(100)
            jnp.ones(3).block_until_ready()
        """
    )
    assert printed.split() == ["True", "spawn"]
