"""The C for JAX's elementwise primitives, with XLA's results at the edges.

A primitive that JAX itself defines by others, such as a random one, has no C. `expand` traces its
definition, and the kernel is written from that.
"""

import sys
from collections.abc import Callable
from functools import partial, reduce
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import random as extend_random

from ..core.jax_internals import ClosedJaxpr, JaxprEqn
from .values import BOOL, C_TYPES, F32, U32, U64, Body, Scalar, Unsupported, make_literal

# Each primitive has templates, by the kinds of dtype that they serve: b for bool, f for floats,
# and i and u for signed and unsigned integers. In a template, T is the C type, U and S its unsigned
# and signed twins, N its bits, and f its functions' suffix. Signed overflow wraps, by way of U.
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LIBRARY = (
    *("acos", "acosh", "asin", "asinh", "atan", "atanh", "cbrt", "cos", "cosh", "erf", "erfc"),
    *("exp", "exp2", "expm1", "lgamma", "log", "log1p", "log2", "sin", "sinh", "sqrt", "tan"),
    "tanh",
)
_CALLS = {
    **{name: {"f": f"MATH({name}{{f}})({{0}})"} for name in _LIBRARY},
    "atan2": {"f": "MATH(atan2{f})({0}, {1})"},
    "erf_inv": {"f": "erfinv{f}({0})"},
    "logistic": {"f": "1 / (1 + MATH(exp{f})(-{0}))"},
    "nextafter": {"f": "MATH(nextafter{f})({0}, {1})"},
    "pow": {"f": "MATH(pow{f})({0}, ({T}){1})"},
    "rsqrt": {"f": "rsqrt{f}({0})"},
}
_TESTS = {
    **{name: {"biuf": f"{{0}} {sign} {{1}}"} for name, sign in _COMPARISONS.items()},
    # These three put floats in a total order, NaN included.
    "eq_to": {"f": "rank({0}) == rank({1})", "biu": "{0} == {1}"},
    "le_to": {"f": "rank({0}) <= rank({1})", "biu": "{0} <= {1}"},
    "lt_to": {"f": "rank({0}) < rank({1})", "biu": "{0} < {1}"},
    "is_finite": {"f": "MATH(fabs{f})({0}) < {infinity}"},
}
_TEMPLATES = {
    **_CALLS,
    **_TESTS,
    "add": {"buf": "{0} + {1}", "i": "({U}){0} + ({U}){1}"},
    "sub": {"uf": "{0} - {1}", "i": "({U}){0} - ({U}){1}"},
    "mul": {"uf": "{0} * {1}", "i": "({U}){0} * ({U}){1}", "b": "{0} & {1}"},
    "neg": {"uf": "-{0}", "i": "-({U}){0}"},
    "div": {
        "f": "{0} / {1}",
        "u": "{1} == 0 ? ~({T})0 : {0} / {1}",
        "i": "{1} == 0 ? -1 : {1} == -1 ? ({T})-({U}){0} : {0} / {1}",
    },
    "rem": {
        "f": "MATH(fmod{f})({0}, {1})",
        "u": "{1} == 0 ? {0} : {0} % {1}",
        "i": "{1} == 0 ? {0} : {1} == -1 ? 0 : {0} % {1}",
    },
    "abs": {"f": "MATH(fabs{f})({0})", "i": "{0} < 0 ? -({U}){0} : ({U}){0}"},
    "sign": {"if": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}", "u": "{0} != 0"},
    "max": {"biuf": "larger({0}, {1})"},
    "min": {"biuf": "smaller({0}, {1})"},
    "floor": {"f": "MATH(floor{f})({0})"},
    "ceil": {"f": "MATH(ceil{f})({0})"},
    "round_away": {"f": "MATH(round{f})({0})"},
    "round_to_even": {"f": "MATH(rint{f})({0})"},
    "one_minus_square": {"f": "(1 + {0}) * (1 - {0})"},
    "and": {"biu": "{0} & {1}"},
    "or": {"biu": "{0} | {1}"},
    "xor": {"biu": "{0} ^ {1}"},
    "not": {"b": "!{0}", "iu": "~{0}"},
    "shift_left": {"iu": "({U}){1} < {N} ? ({U}){0} << {1} : 0"},
    "shift_right_logical": {"iu": "({U}){1} < {N} ? ({U}){0} >> {1} : 0"},
    "shift_right_arithmetic": {"iu": "({S}){0} >> (({U}){1} < {N} ? {1} : {N} - 1)"},
    "population_count": {"iu": "__popcll(({U}){0})"},
    "clz": {"iu": "__clzll(({U}){0}) - (64 - {N})"},
}
ELEMENTWISE = {*_TEMPLATES, "convert_element_type", "select_n", "clamp", "integer_pow", "square"}
ELEMENTWISE |= {"round", "add_any"}
_CALL_COST = 12  # A library function takes about as long to compile as this many additions.
_FIELDS = {
    dtype: {
        "T": name,
        "U": f"u{8 * dtype.itemsize}",
        "S": f"i{8 * dtype.itemsize}",
        "N": 8 * dtype.itemsize,
        "f": "f" if dtype == F32 else "",
        "infinity": make_literal(np.inf, dtype) if dtype.kind == "f" else None,
    }
    for dtype, name in C_TYPES.items()
}
_BY_KIND = {
    (name, kind): template
    for name, templates in _TEMPLATES.items()
    for kinds, template in templates.items()
    for kind in kinds
}

# Integers that are known are folded here, since they decide which entries an index picks.
# Floats are left to the compiler.
_FOLDS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    # XLA rounds a quotient towards 0, and makes it all ones if the divisor is 0.
    "div": lambda a, b: (a - np.fmod(a, b)) // b if b else ~b,
    "rem": lambda a, b: np.fmod(a, b) if b else a,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def apply(code: Body, name: str, *operands: Scalar) -> Scalar:
    """Return the result of the primitive `name`, which has a template, on scalars."""
    dtype = operands[0].dtype
    result = BOOL if name in _TESTS else dtype
    if dtype.kind != "f" and name in _FOLDS and all(x.value is not None for x in operands):
        return make_literal(_FOLDS[name](*(x.value for x in operands)), result)
    if (name, dtype) == ("mul", U32) and any(map(_is_multiplier, operands)):
        x, multiplier = sorted(operands, key=_is_multiplier)
        return _multiply_wide(code, 0, x, multiplier)
    template = _BY_KIND.get((name, dtype.kind))
    if template is None:
        raise Unsupported(f"it uses the primitive {name} on {dtype}, which the kernel cannot write")
    expression = template.format(*operands, **_FIELDS[dtype])
    if (name, dtype) == ("add", U32):
        return code.define_early(expression)
    return code.define(result, expression, _CALL_COST if name in _CALLS else 1)


def _is_multiplier(x: Scalar) -> bool:
    """Whether x is a constant so large that it is no index's stride, as in a random generator."""
    return x.value is not None and x.value >= 2**31


def _multiply_wide(code: Body, number: int, x: Scalar, multiplier: Scalar) -> Scalar:
    """Return word `number` of a 64-bit product: 0 for the low word, and 1 for the high."""
    # Written so, a product whose two words are both used takes one instruction.
    if x.value is not None:
        return make_literal(np.uint64(x.value) * np.uint64(multiplier.value) >> 32 * number, U32)
    return take_word(code, code.define(U64, f"wide_product({x}, {multiplier})"), number)


def convert(code: Body, x: Scalar, dtype: np.dtype) -> Scalar:
    if x.dtype == dtype:
        return x
    if x.dtype.kind == "f" and dtype.kind in "iu":  # C leaves NaN and overflow undefined.
        least, most = (
            make_literal(np.iinfo(dtype).min, dtype),
            make_literal(np.iinfo(dtype).max, dtype),
        )
        return code.define(dtype, f"saturated({x}, {least}, {most})")
    if x.value is not None:
        return make_literal(x.value, dtype)
    return code.define(dtype, f"({C_TYPES[dtype]}){x}")


def reinterpret(code: Body, x: Scalar, dtype: np.dtype) -> Scalar:
    return x if x.dtype == dtype else code.define(dtype, f"bit_cast<{C_TYPES[dtype]}>({x})", 0)


def select(code: Body, which: Scalar, *cases: Scalar) -> Scalar:
    """Return the case that a boolean or an integer numbers, as `lax.select_n` does."""
    if which.value is not None:
        return cases[min(max(int(which.value), 0), len(cases) - 1)]
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        if case.text != chosen.text:
            test = which if which.dtype == BOOL else f"{which} >= {number}"
            chosen = code.define(case.dtype, f"{test} ? {case} : {chosen}")
    return chosen


def multiply_add(code: Body, total: Scalar, a: Scalar, b: Scalar) -> Scalar:
    if total.dtype.kind == "f":
        return code.define(total.dtype, f"{total} + {a} * {b}")
    return apply(code, "add", total, apply(code, "mul", a, b))


def join_words(code: Body, low: Scalar, high: Scalar) -> Scalar:
    return code.define(U64, f"(u64){high} << 32 | {low}", 0)


def take_word(code: Body, pair: Scalar, number: int) -> Scalar:
    return code.define(U32, f"{('low', 'high')[number]}({pair})", 0)


def _raise_to(code: Body, x: Scalar, y: int) -> Scalar:
    """Return x to the integer power y, by repeated squaring."""
    if y < 0:
        return apply(code, "div", make_literal(1, x.dtype), _raise_to(code, x, -y))
    if y < 2:
        return x if y else make_literal(1, x.dtype)
    even = _raise_to(code, apply(code, "mul", x, x), y // 2)
    return apply(code, "mul", x, even) if y % 2 else even


def find_scalar_function(
    code: Body, name: str, params: dict[str, Any], dtype: np.dtype
) -> Callable[..., Scalar] | None:
    """Return what a primitive with results of this dtype does to each entry, if elementwise."""
    match name:
        case "convert_element_type":
            return lambda x: convert(code, x, dtype)
        case "select_n":
            return partial(select, code)
        case "mul":  # Its result may be wider than its operands.
            return lambda *pair: apply(code, name, *(convert(code, x, dtype) for x in pair))
        case "clamp":
            return lambda low, x, high: apply(code, "min", apply(code, "max", x, low), high)
        case "integer_pow" | "square":
            return lambda x: _raise_to(code, x, params.get("y", 2))
        # JAX lacks the next two. A caller may define primitives of these names, to reach the
        # card's wide product and its fast, approximate functions.
        case "high_word":
            return lambda x: _multiply_wide(code, 1, x, make_literal(params["multiplier"], U32))
        case "approximate":
            return lambda x: code.define(F32, f"approximate_{params['function']}({x})")
        case "round":
            away = params["rounding_method"] == lax.RoundingMethod.AWAY_FROM_ZERO
            name = "round_away" if away else "round_to_even"
        case "add_any":
            name = "add"
    return partial(apply, code, name) if name in _TEMPLATES else None


# Primitives that JAX defines by others

_as_keys = partial(jax.random.wrap_key_data, impl="threefry2x32")


def expand(equation: JaxprEqn, definition: Callable) -> ClosedJaxpr:
    """Return the trace of a definition, on the equation's operands and parameters."""
    with equation.ctx.manager:  # It holds `jax_threefry_partitionable`.
        trace = jax.make_jaxpr(lambda *operands: definition(*operands, **equation.params))
        return trace(*(operand.aval for operand in equation.invars))


def find_definition(equation: JaxprEqn) -> Callable | None:
    match equation.primitive.name:
        case "random_seed":
            return _seed
        case "random_split":
            return _split
        case "random_fold_in":
            return _fold_in
        case "random_bits" if len(equation.outvars) == 1 and not equation.params.get("order"):
            return _draw_bits
        case "random_gamma" if _find_gamma_sampler():
            return _draw_gamma
        case "polynomial":
            return _evaluate_polynomial
        case "call_hi_primitive":
            return equation.primitive.to_lojax
    return None


def map_axes(rank: int, function: Callable) -> Callable:
    """Return the function, mapped over its arguments' first `rank` axes."""
    return jax.vmap(map_axes(rank - 1, function)) if rank else function


def _seed(seeds: jax.Array, **_: Any) -> jax.Array:
    return _as_keys(map_axes(seeds.ndim, extend_random.threefry_prng_impl.seed)(seeds))


def _split(keys: jax.Array, *, shape: tuple[int, ...], **_: Any) -> jax.Array:
    split = map_axes(keys.ndim, lambda key: extend_random.threefry_prng_impl.split(key, shape))
    return _as_keys(split(jax.random.key_data(keys)))


def _fold_in(keys: jax.Array, numbers: jax.Array) -> jax.Array:
    shape = jnp.broadcast_shapes(keys.shape, numbers.shape)
    words = jnp.broadcast_to(jax.random.key_data(keys), (*shape, 2))
    fold_in = map_axes(len(shape), extend_random.threefry_prng_impl.fold_in)
    return _as_keys(fold_in(words, jnp.broadcast_to(numbers, shape)))


def _draw_bits(keys: jax.Array, *, bit_width: int, shape: tuple[int, ...], **_: Any) -> jax.Array:
    draw = extend_random.threefry_prng_impl.random_bits
    return map_axes(keys.ndim, lambda key: draw(key, bit_width, shape))(jax.random.key_data(keys))


def _draw_gamma(keys: jax.Array, a: jax.Array, *, log_space: bool, **_: Any) -> jax.Array:
    key_per_variate = _split(keys, shape=(prod(a.shape[keys.ndim :]),))
    sample = jax.vmap(partial(_find_gamma_sampler(), log_space=log_space))
    return sample(key_per_variate.ravel(), a.ravel()).reshape(a.shape)


def _find_gamma_sampler() -> Any:
    """Return JAX's private function of (key, a, log_space) for one gamma variate, or None."""
    return getattr(sys.modules[jax.random.gamma.__module__], "_gamma_one", None)


def _evaluate_polynomial(x: jax.Array, *coefficients: jax.Array, **_: Any) -> jax.Array:
    """Return the polynomial's value by Horner's rule. The constant term comes first."""
    shape = jnp.broadcast_shapes(x.shape, *(c.shape for c in coefficients))
    return jnp.broadcast_to(reduce(lambda total, c: total * x + c, coefficients[::-1]), shape)
