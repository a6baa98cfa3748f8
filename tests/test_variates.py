import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from sgd_vce.core.xla import compute_together
from sgd_vce.engine.random import QuadStream, approximate_normal_pair, normal_pair, philox

from . import plain
from .support import Z_LIMIT

# From Random123's kat_vectors (D. E. Shaw Research): counter, key, output.
KNOWN_ANSWERS = [
    ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    (
        "243f6a88 85a308d3 13198a2e 03707344",
        "a4093822 299f31d0",
        "d16cfe09 94fdcceb 5001e420 24126ea1",
    ),
]
LEAST_P_VALUE = 1e-4


def words(text):
    return np.array([int(word, 16) for word in text.split()], np.uint32)


def sample(method, *arguments, block=0, paths=2**19):
    """Shape (4 times, 2 coordinates, paths)."""

    @jax.jit
    def draw(key):
        stream = QuadStream(key, jnp.uint32(block), jnp.arange(paths, dtype=jnp.uint32))
        return getattr(stream, method)(arguments[0], 2, *arguments[1:])

    return np.array(draw(words("0 7")), float)


@pytest.mark.parametrize("generate", [jax.jit(philox), plain.philox])
@pytest.mark.parametrize(("counter", "key", "output"), KNOWN_ANSWERS)
def test_philox_known_answers(generate, counter, key, output):
    np.testing.assert_array_equal(generate(words(key), list(words(counter))), words(output))


@pytest.mark.parametrize("pair", [normal_pair, approximate_normal_pair])
def test_normals_match_library_functions_out_to_the_extreme_words(pair):
    edges = words("0 1 2 3 7fffffff 80000000 80000001 fffffffc fffffffe ffffffff")
    random = np.random.default_rng(0).integers(2**32, size=(2, 10**5), dtype=np.uint32)
    radial, angular = np.hstack([np.reshape(np.meshgrid(edges, edges), (2, -1)), random])
    ours = np.array(jax.jit(pair)(radial, angular))
    exact = np.array(plain.box_muller(radial, angular))
    # Float32 rounds the uniform by 3e-8, which moves a radius r by 3e-8 / r.
    radius = np.hypot(*exact)
    assert (abs(ours - exact) < 5e-7 * radius + 1e-7 / radius).all()
    assert abs(ours).max() == pytest.approx(6.56, abs=0.01)


def test_normals_have_the_normal_distribution_and_tails():
    x = sample("normal", 0).ravel()
    assert stats.kstest(x, "norm").pvalue > LEAST_P_VALUE
    for cut in (2, 3, 4):
        beyond = stats.binomtest(int((abs(x) > cut).sum()), len(x), 2 * stats.norm.sf(cut))
        assert beyond.pvalue > LEAST_P_VALUE


@pytest.mark.parametrize("power", [1, 2])
def test_times_coordinates_channels_and_paths_are_uncorrelated(power):
    base = sample("normal", 0)
    others = sample("normal", 1), sample("normal", 0, block=1), np.roll(base, 1, axis=-1)
    rows = np.concatenate([base, *others]).reshape(32, -1) ** power
    z = np.corrcoef(rows)[np.triu_indices(32, 1)] * np.sqrt(rows.shape[1])
    assert abs(z).max() < Z_LIMIT


@pytest.mark.parametrize("df", [2.5, 5.0, 1000.0])
def test_student_t_distribution(df):
    x = sample("student_t", 0, jnp.float32(df), paths=2**17).ravel()
    assert stats.kstest(x, stats.t(df).cdf).pvalue > LEAST_P_VALUE
    beyond = int((abs(x) > stats.t.isf(1e-4, df)).sum())
    assert stats.binomtest(beyond, len(x), 2e-4).pvalue > LEAST_P_VALUE


def test_signs_are_fair():
    x = sample("signs", 0).ravel()
    assert set(np.unique(x)) == {-1, 1}
    assert stats.binomtest(int((x > 0).sum()), len(x)).pvalue > LEAST_P_VALUE


def test_one_pass_is_the_identity():
    floats = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 1e-30, -3.1], np.float32)
    tree = {"a": floats, "b": -floats, "bits": words("0 ffffffff"), "flag": np.array([True])}
    for name, leaf in jax.jit(compute_together)(tree).items():
        np.testing.assert_array_equal(leaf, tree[name], strict=True)
    assert np.signbit(jax.jit(compute_together)(floats)[1])
