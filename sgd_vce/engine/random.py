"""The random stream, and the generator and the distributions behind it.

One Philox call, on the counter (quad, path, coordinate, 4 · channel + call), serves one coordinate
for the four times of a quad. Nothing else enters, so no tiling can change a path. All of it is
plain arithmetic, which a compiler can vectorise.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import factorial, log, pi
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.arrays import Array, get_namespace
from ..core.inputs import abridge
from ..core.jax_internals import Primitive, batching, mlir, xla
from ..core.xla import compute_together
from ..model.rng import Counts, Variates

QUAD = 4  # Quad k covers the times 4k + 1, …, 4k + 4.
CHANNEL_ERROR, CHANNEL_START = 2, 3  # The noise has channels 0 and 1.
CHANNEL_METHOD_NORMALS, CHANNEL_METHOD_WORDS = 4, 5
CHANNEL_COPIES = 6
_CALLS_PER_CHANNEL = 4

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_INCREMENTS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10

# Taylor coefficients in x², cut where the next term is below float32's rounding.
_ATANH = [1 / (2 * k + 1) for k in range(5)]
_SIN = [(-1) ** k / factorial(2 * k + 1) for k in range(5)]
_COS = [(-1) ** k / factorial(2 * k) for k in range(5)]

_MANTISSA_BITS = 23
_SQRT_HALF_BITS = int(np.float32(0.5**0.5).view(np.int32))


class QuadStream(NamedTuple):
    """One quad's random numbers. Each method returns four arrays, with paths on the last axis."""

    key: Array
    quad: Array
    paths: Array
    approximate: bool = False  # whether normals use a card's special-function unit

    def words(self, channel: int, size: int, call: int = 0) -> tuple[jax.Array, ...]:
        coordinates = jnp.arange(size, dtype=jnp.uint32)[:, None]
        use = np.uint32(_CALLS_PER_CHANNEL * channel + call)
        # The first round multiplies words 0 and 2, which are the same for all paths.
        return compute_together(philox(self.key, (self.quad, self.paths, coordinates, use)))

    def normal(self, channel: int, size: int) -> list[jax.Array]:
        a, b, c, d = self.words(channel, size)
        make_pair: Callable = approximate_normal_pair if self.approximate else normal_pair
        return compute_together([*make_pair(a, b), *make_pair(c, d)])

    def signs(self, channel: int, size: int) -> list[jax.Array]:
        words = self.words(channel, size)
        return [_flip_sign(jnp.ones(word.shape, jnp.float32), word) for word in words]

    def student_t(self, channel: int, size: int, df: Any) -> list[jax.Array]:
        calls = [self.words(channel, size, call) for call in range(3)]
        return compute_together([_student_t(a, b, c, df) for a, b, c in zip(*calls, strict=True)])

    def keys(self, channel: int) -> list[Array]:
        # The channel's last call, which no distribution reaches.
        words = self.words(channel, 2, call=_CALLS_PER_CHANNEL - 1)
        return [jax.random.wrap_key_data(pair.T, impl="threefry2x32") for pair in words]

    def variates(self, for_normals: int, for_words: int, counts: Counts) -> list[Variates]:
        """Return what an `Rng` hands out, from these two channels."""
        nothing = [None] * QUAD
        parts: tuple = (
            self.normal(for_normals, counts.normals) if counts.normals else nothing,
            self.words(for_words, counts.words) if counts.words else nothing,
            self.keys(for_normals) if counts.keys else nothing,
        )
        return list(map(Variates, *parts))


def read_key_words(key: Any) -> Array:
    """Return Philox's two key words, from a JAX key. Two words are taken as they are."""
    if getattr(key, "shape", None) == (2,) and key.dtype == np.uint32:
        return get_namespace(key).asarray(key)
    try:
        words = jax.random.key_data(key)
    except TypeError:
        words = None
    if words is None or words.ndim != 1:
        raise ValueError(f"key is {abridge(key)}; give one key, such as jax.random.key(0)")
    if len(words) != 2:  # Some of JAX's generators have longer keys.
        words = jax.random.bits(key, (2,), jnp.uint32)
    return get_namespace(words).asarray(words)


# Random bits and their distributions


@jax.jit  # so that it is traced once
def philox(key: Array, counter: Sequence[Array]) -> tuple[Array, ...]:
    """Return four words for a four-word counter, by Philox4x32-10.

    The generator is that of Salmon, Moraes, Dror and Shaw (2011).
    """
    x0, x1, x2, x3 = jnp.broadcast_arrays(*counter)
    m0, m1 = _MULTIPLIERS
    for round_ in range(_ROUNDS):
        k0, k1 = (key[i] + np.uint32(round_ * _KEY_INCREMENTS[i] % 2**32) for i in (0, 1))
        low0, low2 = np.uint32(m0) * x0, np.uint32(m1) * x2
        x0, x1, x2, x3 = high_word(m1, x2) ^ x1 ^ k0, low2, high_word(m0, x0) ^ x3 ^ k1, low0
    return x0, x1, x2, x3


@jax.jit
def normal_pair(radial: Array, angular: Array) -> tuple[Array, Array]:
    """Return two independent float32 normals from two words (Box–Muller). Tails end at 6.56."""
    # The radius has a random sign, so half a circle of angles covers the plane.
    radius = _flip_sign(jnp.sqrt(-2 * _log(_uniform(radial))), radial)
    cos, sin = _half_circle(angular)
    return radius * cos, radius * sin


def approximate_normal_pair(radial: Array, angular: Array) -> tuple[Array, Array]:
    """Return the same normals to about 1e-5, from a card's special-function unit."""
    uniform = _uniform(radial)
    # Near 1 that unit's logarithm has an absolute error, which the square root would magnify.
    gap = 1 - uniform
    square = lax.select(
        gap < 2.0**-7,
        gap * _series([2, 1, 2 / 3], gap),
        -2 * log(2) * _approximate("log2", uniform),
    )
    radius = _flip_sign(_approximate("sqrt", square), radial)
    angle = _to_float(angular) * (pi / 2 * 2.0**-31)
    return radius * _approximate("cos", angle), radius * _approximate("sin", angle)


def _student_t(coarse: Array, fine: Array, angular: Array, df: Array) -> jax.Array:
    """Return a Student-t variate from three words, by Bailey's polar method (1994)."""
    # The uniform takes two words, as heavy tails need its depth.
    uniform = (_to_float(coarse >> 1) + _to_float((fine >> 1) | 1) * 2.0**-31) * 2.0**-31
    # At a uniform of 1 the square root would have no derivative in df.
    exponential = jnp.maximum(-_log(uniform), 2.0**-25).astype(df.dtype)
    radius = jnp.sqrt(df * jnp.expm1(2 / df * exponential))
    return radius * _flip_sign(_half_circle(angular)[0], coarse).astype(df.dtype)


def _uniform(word: Array) -> Array:
    """Return a number in (0, 1], from all but the lowest bit."""
    return _to_float((word >> 1) | 1) * 2.0**-31


def _to_float(word: Array) -> Array:
    """Return the word's value as a signed integer, which converts in one instruction."""
    return lax.bitcast_convert_type(word, jnp.int32).astype(jnp.float32)


def _flip_sign(x: Array, word: Array) -> jax.Array:
    """Flip x where the word's lowest bit is set."""
    flipped = lax.bitcast_convert_type(x, jnp.uint32) ^ (word << 31)
    return lax.bitcast_convert_type(flipped, jnp.float32)


def _series(coefficients: list, x: Array) -> Array:
    """Return the polynomial with these coefficients, the lowest first, by Horner's rule."""
    *lower, total = coefficients
    for coefficient in reversed(lower):
        total = total * x + coefficient
    return total


def _log(x: Array) -> Array:
    """Return the natural logarithm of a positive float32."""
    # Split x into 2^n · m with m in [√½, √2). Then log m = 2 atanh((m − 1) / (m + 1)).
    bits = lax.bitcast_convert_type(x, jnp.int32)
    n = (bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    m = lax.bitcast_convert_type(bits - (n << _MANTISSA_BITS), jnp.float32)
    s = (m - 1) / (m + 1)
    return n.astype(jnp.float32) * log(2) + 2 * s * _series(_ATANH, s * s)


def _half_circle(word: Array) -> tuple[Array, Array]:
    """Return the cosine and the sine of a uniform angle in [−π/2, π/2]."""
    # The series are short for half of the angle, which is then doubled.
    half = _to_float(word) * (pi / 4 * 2.0**-31)
    cos, sin = _series(_COS, half * half), half * _series(_SIN, half * half)
    return 1 - 2 * sin * sin, 2 * sin * cos


# Operations that the kernel writes as single instructions, and XLA in the ordinary way

_high_word_primitive = Primitive("high_word")
_approximate_primitive = Primitive("approximate")


def high_word(multiplier: int, word: Array) -> jax.Array:
    """Return the upper 32 bits of the product of two words."""
    return _high_word_primitive.bind(word, multiplier=multiplier)


def _approximate(function: str, x: Array) -> Array:
    """Return the "log2", "sqrt", "sin" or "cos" of float32, which a card may compute to 21 bits."""
    return _approximate_primitive.bind(x, function=function)


def _lower_by_widening(context: Any, word: Any, multiplier: int) -> Any:
    def multiply(word: Array) -> Array:
        return (word.astype(jnp.uint64) * np.uint64(multiplier) >> 32).astype(jnp.uint32)

    with jax.enable_x64(True):  # Otherwise the 64-bit product would be truncated.
        return mlir.lower_fun(multiply, multiple_results=False)(context, word)


def _lower_natively(context: Any, word: Any, multiplier: int) -> Any:
    def multiply(word: Array) -> Array:
        return lax.mulhi(word, jnp.full_like(word, multiplier))

    return mlir.lower_fun(multiply, multiple_results=False)(context, word)


for primitive in _high_word_primitive, _approximate_primitive:
    primitive.def_impl(partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(lambda x, **settings: x)
    batching.defvectorized(primitive)
mlir.register_lowering(_high_word_primitive, _lower_by_widening)
# It triples Philox's speed with AVX2. Before JAX 0.12 it fails to compile for several devices.
if jax.__version_info__ >= (0, 12):
    mlir.register_lowering(_high_word_primitive, _lower_natively, platform="cpu")
mlir.register_lowering(
    _approximate_primitive, mlir.lower_fun(lambda x, function: getattr(jnp, function)(x), False)
)
