"""TODO"""

from collections.abc import Callable
from functools import partial, reduce
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.arrays import Array
from ..core.jax_internals import ClosedJaxpr, JaxprEqn, gamma_sampler, threefry_prng_impl
from .values import BOOL, C_TYPES, F32, U32, U64, Body, Scalar, Unsupported, known

# SECTION: JAX's elementwise primitives on scalars, with XLA's results at the edges.

# Templates, by the kinds of dtype that they serve. T is the C type, U and S its unsigned and signed
# twins, N its bits, and f the suffix of its functions. Signed overflow wraps, by way of U.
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
    **{
        f"{name}_to": {
            "f": f"rank({{0}}) {_COMPARISONS[name]} rank({{1}})",
            "biu": f"{{0}} {_COMPARISONS[name]} {{1}}",
        }
        for name in ("eq", "le", "lt")
    },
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
        "f": "f" * (dtype == F32),
        "infinity": known(np.inf, dtype) if dtype.kind == "f" else None,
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
    dtype = operands[0].dtype
    result = BOOL if name in _TESTS else dtype
    if dtype.kind != "f" and name in _FOLDS and all(x.value is not None for x in operands):
        return known(_FOLDS[name](*(x.value for x in operands)), result)
    if (name, dtype) == ("mul", U32) and any(map(_is_multiplier, operands)):
        return _product_word(code, 0, *sorted(operands, key=_is_multiplier))
    template = _BY_KIND.get((name, dtype.kind))
    if template is None:
        raise Unsupported(f"it uses the primitive {name} on {dtype}, which the kernel cannot write")
    expression = template.format(*operands, **_FIELDS[dtype])
    if (name, dtype) == ("add", U32):
        return code.define_early(expression)
    return code.define(result, expression, _CALL_COST if name in _CALLS else 1)


def _is_multiplier(x: Scalar) -> bool:
    """Whether it is large enough to be a generator's, and so no index's stride."""
    return x.value is not None and x.value >= 2**31


def _product_word(code: Body, number: int, x: Scalar, multiplier: Scalar) -> Scalar:
    """A word of a 64-bit product. The card finds both in one instruction, if it is asked so."""
    if x.value is not None:
        return known(np.uint64(x.value) * np.uint64(multiplier.value) >> 32 * number, U32)
    return word(code, code.define(U64, f"wide_product({x}, {multiplier})"), number)


def convert(code: Body, x: Scalar, dtype: np.dtype) -> Scalar:
    if x.dtype == dtype:
        return x
    if x.dtype.kind == "f" and dtype.kind in "iu":
        least, most = known(np.iinfo(dtype).min, dtype), known(np.iinfo(dtype).max, dtype)
        return code.define(dtype, f"saturated({x}, {least}, {most})")
    if x.value is not None:
        return known(x.value, dtype)
    return code.define(dtype, f"({C_TYPES[dtype]}){x}")


def reinterpret(code: Body, x: Scalar, dtype: np.dtype) -> Scalar:
    return x if x.dtype == dtype else code.define(dtype, f"bit_cast<{C_TYPES[dtype]}>({x})", 0)


def select(code: Body, which: Scalar, *cases: Scalar) -> Scalar:
    """`lax.select_n`: the case that a boolean or an integer numbers."""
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


def joined(code: Body, low: Scalar, high: Scalar) -> Scalar:
    return code.define(U64, f"(u64){high} << 32 | {low}", 0)


def word(code: Body, pair: Scalar, number: int) -> Scalar:
    return code.define(U32, f"{('low', 'high')[number]}({pair})", 0)


def _power(code: Body, x: Scalar, y: int) -> Scalar:
    if y < 0:
        return apply(code, "div", known(1, x.dtype), _power(code, x, -y))
    if y < 2:
        return x if y else known(1, x.dtype)
    even = _power(code, apply(code, "mul", x, x), y // 2)
    return apply(code, "mul", x, even) if y % 2 else even


def scalar_function(
    code: Body, name: str, params: dict[str, Any], dtype: np.dtype
) -> Callable[..., Scalar] | None:
    """What a primitive with results of this dtype does to each entry, if it is elementwise."""
    match name:
        case "convert_element_type":
            return lambda x: convert(code, x, dtype)
        case "select_n":
            return lambda *operands: select(code, *operands)
        case "mul":  # Its result may be wider than its operands.
            return lambda *pair: apply(code, name, *(convert(code, x, dtype) for x in pair))
        case "clamp":
            return lambda low, x, high: apply(code, "min", apply(code, "max", x, low), high)
        case "integer_pow" | "square":
            return lambda x: _power(code, x, params.get("y", 2))
        case "high_word":
            return lambda x: _product_word(code, 1, x, known(params["multiplier"], U32))
        case "approximate":
            return lambda x: code.define(F32, f"approximate_{params['function']}({x})")
        case "round":
            away = params["rounding_method"] == lax.RoundingMethod.AWAY_FROM_ZERO
            name = "round_away" if away else "round_to_even"
        case "add_any":
            name = "add"
    return (lambda *operands: apply(code, name, *operands)) if name in _TEMPLATES else None


# SECTION: Primitives that JAX itself defines by others. The kernel is written from JAX's definitions.

_as_keys = partial(jax.random.wrap_key_data, impl="threefry2x32")


def _over(rank: int, function: Callable[..., Array]) -> Callable[..., Array]:
    return jax.vmap(_over(rank - 1, function)) if rank else function


def _seed(seeds: Array, **_: Any) -> Array:
    return _as_keys(_over(seeds.ndim, threefry_prng_impl.seed)(seeds))


def _split(keys: Array, *, shape: tuple[int, ...], **_: Any) -> Array:
    split = _over(keys.ndim, lambda key: threefry_prng_impl.split(key, shape))
    return _as_keys(split(jax.random.key_data(keys)))


def _fold_in(keys: Array, numbers: Array) -> Array:
    shape = jnp.broadcast_shapes(keys.shape, numbers.shape)
    words = jnp.broadcast_to(jax.random.key_data(keys), (*shape, 2))
    fold_in = _over(len(shape), threefry_prng_impl.fold_in)
    return _as_keys(fold_in(words, jnp.broadcast_to(numbers, shape)))


def _bits(keys: Array, *, bit_width: int, shape: tuple[int, ...], **_: Any) -> Array:
    bits = _over(keys.ndim, lambda key: threefry_prng_impl.random_bits(key, bit_width, shape))
    return bits(jax.random.key_data(keys))


def _gamma(keys: Array, a: Array, *, log_space: bool, **_: Any) -> Array:
    """Each variate has a key of its own."""
    each = _split(keys, shape=(prod(a.shape[keys.ndim :]),))
    sample = jax.vmap(partial(gamma_sampler(), log_space=log_space))
    return sample(each.ravel(), a.ravel()).reshape(a.shape)


def _polynomial(x: Array, *coefficients: Array, **_: Any) -> Array:
    shape = jnp.broadcast_shapes(x.shape, *(each.shape for each in coefficients))
    return jnp.broadcast_to(reduce(lambda total, each: total * x + each, coefficients[::-1]), shape)


def _definition(equation: JaxprEqn) -> Callable[..., Any] | None:
    match equation.primitive.name:
        case "random_seed":
            return _seed
        case "random_split":
            return _split
        case "random_fold_in":
            return _fold_in
        case "random_bits" if len(equation.outvars) == 1 and not equation.params.get("order"):
            return _bits
        case "random_gamma" if gamma_sampler():
            return _gamma
        case "polynomial":
            return _polynomial
        case "call_hi_primitive":
            return equation.primitive.to_lojax
    return None


def expansion(equation: JaxprEqn) -> ClosedJaxpr | None:
    """The trace of the equation's definition, if it has one."""
    definition = _definition(equation)
    if definition is None:
        return None
    with equation.ctx.manager:  # It holds `jax_threefry_partitionable`.
        trace = jax.make_jaxpr(lambda *operands: definition(*operands, **equation.params))
        return trace(*(operand.aval for operand in equation.invars))
