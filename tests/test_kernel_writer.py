"""Each primitive that a kernel can write, against JAX. One kernel holds many, to compile once."""

from contextlib import nullcontext
from functools import partial
from itertools import product
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random

from benchmarks.machine_code import machine_code
from sgd_vce.codegen import compilers
from sgd_vce.codegen.lanes import Lanes
from sgd_vce.codegen.launch import compile_cuda, list_sources, per_thread
from sgd_vce.codegen.values import is_key
from sgd_vce.core.jax_internals import Primitive
from sgd_vce.engine.random import high_word

MODES = ("clip", "fill", "promise_in_bounds")


@pytest.fixture(autouse=True)
def compile_quickly(monkeypatch):
    """These kernels are long and run once, so optimising them would take most of the time."""
    monkeypatch.setattr(compilers, "_HOST_FLAGS", (*compilers._HOST_FLAGS, "-O0"))


def compare(function, shared, own, rtol=0.0, atol=0.0, lanes=(1,), shortest=2):
    """Run it with each count of lanes, to which an axis as long as `shortest` is dealt."""
    # XLA is the reference, so its optimisations are of no use here.
    unoptimised = {"xla_backend_optimization_level": 0}
    mapped = jax.vmap(function, (None, -1), -1)
    expected = jax.jit(mapped, compiler_options=unoptimised)(shared, own)
    for count in lanes:
        with mock.patch("sgd_vce.codegen.lanes._SHORTEST_DEALT", shortest):
            found = jax.jit(partial(per_thread, function, lanes=count))(shared, own)
        assert_same(found, expected, rtol, atol, f"with {count} lanes")


def assert_same(found, expected, rtol, atol, where):
    """With no tolerance, the signs of zeros must agree too."""
    for (path, ours), theirs in zip(
        jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True
    ):
        name = f"{jax.tree_util.keystr(path)} {where}"
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
        a, b = (np.asarray(random.key_data(x) if is_key(x.dtype) else x) for x in (ours, theirs))
        if a.dtype.kind == "f" and rtol:
            np.testing.assert_allclose(a, b, rtol, atol, err_msg=name)
            continue
        np.testing.assert_array_equal(a, b, name)
        if a.dtype.kind == "f":
            np.testing.assert_array_equal(np.signbit(a[a == 0]), np.signbit(b[b == 0]), name)


def with_width(bits):
    return jax.enable_x64(True) if bits == 64 else nullcontext()


def pairs(numbers, dtype):
    return tuple(np.array(list(product(numbers, repeat=2)), dtype).T)


def float_pairs(bits):
    sizes = [0.0, 1e-5, 0.3, 0.5, 0.999, 1.0, 1.5, 2.5, 7.25, 2.0**31, 2.0**32, 2.0**63, np.inf]
    return pairs([*sizes, *(-x for x in sizes), np.nan], f"float{bits}")


def integer_pairs(dtype):
    ends = np.iinfo(dtype)
    negatives = [-1, -7] if ends.min < 0 else []
    return pairs([ends.min, ends.max, 0, 1, 2, 5, 31, 32, 33, 63, 64, *negatives], dtype)


def applied(names, *operands):
    return {name: getattr(lax, name)(*operands) for name in names.split()}


def conversions(x):
    names = ["bool", "int32", "uint32", "float32"]
    if jax.config.jax_enable_x64:
        names += ["int64", "uint64", "float64"]
    numbers = {f"to {name}": x.astype(name) for name in names}
    if x.dtype == bool:
        return numbers
    return numbers | {f"as {name}": lax.bitcast_convert_type(x, name) for name in names[1:3]}


def exact_floats(_, own):
    x, y = own
    return {
        **applied("neg abs sign floor ceil round is_finite square stop_gradient", x),
        **applied("add sub mul div rem eq ne lt le gt ge", x, y),
        **conversions(x),
        # Which zero is the larger is left open, and the neighbours of zero are subnormal.
        **applied("max min", x, jnp.where(y == 0, 1, y)),
        "nextafter": lax.nextafter(jnp.where(x == 0, 1, x), y),
        "even": jnp.round(x),
        "clamp": lax.clamp(x.dtype.type(-1), x, jnp.where(y == 0, 1, y)),
        "constants": [jnp.where(x > y, c, x) for c in (np.nan, -np.inf, -0.0, 0.1, 1e-30)],
        "extremes": [f(jnp.stack([x, y, x])) for f in (jnp.argmax, jnp.argmin)],
        "place": jnp.searchsorted(jnp.array([-1, 0, 0.5, np.inf, np.nan], x.dtype), x),
    }


def special_functions(_, own):
    x, y = own
    return {
        **applied("exp exp2 expm1 log log1p sqrt rsqrt cbrt logistic erf erfc erf_inv", x),
        **applied("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh", x),
        **applied("pow atan2", x, y),
        "lgamma": lax.lgamma(jnp.abs(x)),
        "log2": jnp.log2(x),
        "powers": [x**n for n in (-2, 0, 1, 3, 6)] + [lax.pow(x, (y > 0).astype(np.int32) + 2)],
        "slope": jax.grad(lambda x: jnp.tanh(x) + x)(x),
    }


def integers(_, own):
    def of(x, y):
        return {
            **applied("neg sign bitwise_not population_count clz", x),
            **applied("add sub mul div rem max min eq ne lt le gt ge", x, y),
            **applied("bitwise_and bitwise_or bitwise_xor", x, y),
            **applied("shift_left shift_right_logical shift_right_arithmetic", x, y),
            **conversions(x),
            "others": [
                jnp.abs(x),
                x**3,
                x + 1 > x,
                x << 3,
                x >> 70,
                x // 7,
                x % -np.array(3, x.dtype),
            ],
        }

    (x, y), (u, v) = own
    a, b = x > 1, y > 1
    return {
        "signed": of(x, y),
        "unsigned": of(u, v),
        "booleans": [a & b, a | b, a ^ b, ~a, a == b, a < b, jnp.maximum(a, b), conversions(a)],
        "choice": lax.select_n((u % 3).astype(np.int32), x, y, -x),
    }


@pytest.mark.parametrize("bits", [32, 64])
def test_float_arithmetic_at_the_edges(bits):
    with with_width(bits):
        compare(exact_floats, (), float_pairs(bits))


@pytest.mark.parametrize(("bits", "rtol"), [(32, 1e-5), (64, 1e-12)])
def test_special_functions_at_the_edges(bits, rtol):
    with with_width(bits):
        compare(special_functions, (), float_pairs(bits), rtol, rtol / 10)


@pytest.mark.parametrize("bits", [32, 64])
def test_integer_arithmetic_at_the_edges(bits):
    signed, unsigned = integer_pairs(f"int{bits}"), integer_pairs(f"uint{bits}")
    with with_width(bits):
        compare(integers, (), (signed, tuple(np.resize(x, len(signed[0])) for x in unsigned)))


def test_known_integers_fold_to_what_is_computed():
    def folded(_, x):
        numbers = jnp.stack([jnp.int32(n) for n in (-(2**31), -7, -1, 0, 2, 2**31 - 1)])
        names = "add sub mul div rem max min eq lt ge bitwise_and bitwise_xor"
        return [
            applied(names, a[:, None], a[None]) | applied("neg sign bitwise_not", a)
            for a in (numbers, numbers.astype(np.uint32))
        ]

    compare(folded, (), np.zeros(1))


def moved(x):
    """Of an array of shape (2, 3, 4)."""
    return {
        "views": [x.T, x[::-1, 1:, ::2], x[1, :, None], x.reshape(4, 6), x.T.reshape(-1)[5:9]],
        "views of views": [x[::-1].T[1:3, ::-2], x[:, 1].reshape(8), x[1].reshape(2, 6)[:, 4]],
        "reordered": lax.reshape(x, (6, 4), (2, 0, 1)),
        "broadcast": jnp.broadcast_to(x[:, :1, 2], (3, 2, 2)),
        "parts": [jnp.split(x, [1], 2), jnp.unstack(x[0], axis=1)],
        "joined": [jnp.concatenate([x[0], x[1, :1]]), jnp.stack([x[0], x[1]], 1)],
        "tiled": jnp.tile(x[0, :2, :2], (2, 1, 2)),
        "padded": lax.pad(x[0], x[1, 0, 0], [(1, -1, 1), (-1, 2, 0)]),
        "triangles": [jnp.tril(x[0]), jnp.diag(x[0]), jnp.diag(x[0, 0]), jnp.trace(x[1])],
        "empty": [x[:, :0], x[:0].sum(0), x[:0].prod(), x[0, :, :0] @ x[0, :0]],
    }


def reduced(x, table):
    n = x.astype(np.int32)
    return {
        "floats": [x.sum((0, 2)), x[0].prod(0), x.max(1), x.min(), x.argmax(2), x.argmin(0)],
        "integers": [n.sum(), n.max(0), lax.reduce_xor(n, (1,)), (n > 2).any(1), (n > 2).all(0)],
        "running": [f(x[0], 1, back) for f in (lax.cumsum, lax.cummax) for back in (False, True)],
        "more running": [lax.cumprod(x[0], 0), lax.cummin(n[1], 1)],
        "products": [x[0] @ table[0, 0], jnp.einsum("bij,bkj->kbi", x, table), n[0] @ n[1].T],
        "more products": [jnp.einsum("ijk,ijk", x, table), jnp.outer(x[0, 0], table[1, 1])],
        "widened": lax.dot(n[0], n[1].T, preferred_element_type=np.float32),
    }


def arrays(table, own):
    x, nothing = own
    return {
        "nothing": [
            nothing + 1,
            nothing[x[0, 0, 0].astype(int)],
            lax.scan(jnp.divmod, x[0, 0, :0], nothing)[0],
        ],
        "in memory": [moved(table), moved(x)],
        "in registers": moved(x + 10),
        "reduced": reduced(x, table),
    }


def whole_numbers(*shape, dtype=np.float32):
    """Their sums and products are exact in any order."""
    return np.random.default_rng(len(shape)).integers(1, 9, shape).astype(dtype)


def test_moves_reductions_and_products():
    own = whole_numbers(2, 3, 4, 3), np.zeros((2, 0, 3))
    compare(arrays, whole_numbers(2, 3, 4), own, lanes=(1, 2, 64))


def read(x, i, j):
    """Of an array of shape (4, 3)."""
    both, window = jnp.stack([i, j]), lax.GatherDimensionNumbers((0, 2), (), (1, 0))
    corners = jnp.stack([both, both[::-1]])
    return {
        "slices": [x[i], x[:, j], x.T[j, i], lax.dynamic_slice(x, (i, j), (2, 2))],
        "unsigned": lax.dynamic_index_in_dim(x, i.astype(np.uint32)),
        "rows": [x.at[both].get(mode=mode) for mode in MODES],
        "entries": x.at[both, both[::-1]].get(mode="fill", fill_value=-1),
        "windows": [lax.gather(x, corners, window, (2, 2), mode=mode) for mode in MODES[:2]],
        "along": jnp.take_along_axis(x[:2], both[:, None], 1),
        "known": x.at[jnp.arange(3) * 2].get(mode="fill"),
    }


def indexed(table, own):
    x, i, j = own
    both, rows, y = jnp.stack([i, j]), x[:2] + 1, 2 * x
    fixed = lax.stop_gradient(table)  # JAX cannot differentiate every scatter.
    window = lax.ScatterDimensionNumbers((0, 1), (), (0, 1))
    return {
        "read": [read(table, i, j), read(x, i, j), read(y, i, j)],
        "slice": [lax.dynamic_update_slice(z, rows[:, :2], (i, j)) for z in (table, y)],
        "set": [y.at[i, j].set(0, mode=mode) for mode in ("clip", "drop")],
        "combined": [getattr(y.at[both], f)(rows) for f in ("add", "subtract", "min", "max")],
        "others": [fixed.at[both].multiply(fixed[:2]), fixed.at[:, j].apply(jnp.negative)],
        "windows": [lax.scatter_add(y, both, rows[:, :2], window, mode=m) for m in MODES[:2]],
        "batched": jax.vmap(lambda row, k: row.at[k].add(5))(rows, both),
        "known": y.at[jnp.arange(2) * 5, 1].set(7),
    }


def indices():
    i, j = pairs([-(2**31), -5, -1, 0, 1, 2, 3, 4, 2**31 - 1], np.int32)
    return whole_numbers(4, 3), (whole_numbers(4, 3, len(i)), i, j)


def test_reads_and_updates_inside_and_outside_the_bounds():
    compare(indexed, *indices(), lanes=(1, 2))


def test_a_large_table_costs_nothing():
    def row(data, i):
        return {"row": data[i] @ data[jnp.stack([i, i + 1])].T, "column": data.T[3, i]}

    compare(row, whole_numbers(100_000, 4), np.array([0, 77_777, 99_998]), lanes=(1, 4))


def test_a_loop_reads_small_and_large_inputs_and_steady_sums():
    def path(shared, own):
        (small, large, words), (x, n) = shared, own

        def step(t, carry):
            x, word = carry
            return (large @ x + small) % 7, (word * np.uint32(2**32 - 5)) ^ (words[0] + words[1])

        return lax.fori_loop(0, n, step, (x, words[1]))

    shared = whole_numbers(8), whole_numbers(8, 8), whole_numbers(2, dtype=np.uint32)
    compare(path, shared, (whole_numbers(8, 3), np.arange(3)), lanes=(1, 4))


def test_offsets_past_32_bits_are_written_in_64():
    shapes = [jax.ShapeDtypeStruct(x, np.int32) for x in ((2**30, 8), (3, 2**31))]
    (text,) = list_sources(jax.make_jaxpr(partial(per_thread, lambda a, i: a[i[2]]))(*shapes))
    assert "EACH_THREAD(u64" in text and f"in1[{2**32}]" in text and "in0 + (i64)" in text


@jax.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))


def control(table, own):
    x, n = own

    def count_down(n):
        return lax.while_loop(lambda c: c[0] > 0, lambda c: (c[0] - 1, c[1] + x * c[0]), (n, x))

    def nested(k, total):
        return lax.fori_loop(
            0, k, lambda j, a: lax.cond(j == 1, jnp.flip, lambda a: a + j, a), total
        )

    def running(total, row):
        return 2 * total + row, total[0]

    branches = [lambda: (x, table[0]), lambda: (x + 1, x), lambda: (table[n], table[1] * x)]
    return {
        "switch": [lax.switch(n, branches), lax.switch(jnp.int32(1), branches)],
        "after a branch": x + 1,
        "swap": lax.fori_loop(0, n, lambda _, c: (c[1], c[0] + 1, c[2][::-1]), (x, -x, x)),
        "nested": lax.fori_loop(0, n, nested, x),
        "uneven": jax.vmap(count_down)(jnp.stack([n, 3 - n])),
        "stacked": [lax.scan(running, x, table, reverse=back) for back in (False, True)],
        "rolled": [lax.scan(running, x, table, reverse=back)[0] for back in (False, True)],
        "from registers": lax.scan(running, x, table + x[0], unroll=2)[0],
        "no turns": lax.scan(running, x, table[:0]),
        "calls": [jax.nn.relu(x - 4), doubled(lax.stop_gradient(x)), jax.checkpoint(jnp.square)(x)],
        "barrier": lax.optimization_barrier((x, n)),
    }


def loops():
    return whole_numbers(4, 3), (whole_numbers(3, 7), np.arange(-1, 6, dtype=np.int32))


def test_branches_loops_and_calls():
    compare(control, *loops(), lanes=(1, 2, 32))


def draws(shared, own):
    key, n = own
    keys = random.split(key, (2, 2))
    return {
        "keys": [keys, random.key(n), random.fold_in(shared, n), keys[n % 2, 1], random.clone(key)],
        "many": jax.vmap(random.fold_in, (None, 0))(key, jnp.arange(2)),
        "raw": random.uniform(random.split(random.PRNGKey(n))[0]),
        "bits": [random.bits(key, (3,)), jax.vmap(random.bits)(keys[0])],
        "normal": random.normal(key, (2,)),
    }


def distributions(_, key):
    weights = jnp.array([0.2, 0.5, 0.3])
    return {
        "discrete": [random.randint(key, (), -3, 9), random.bernoulli(key)],
        "weighted": [random.categorical(key, weights), random.choice(key, 3, p=weights)],
        "gamma": random.gamma(key, jnp.array([0.5, 3.0])),
        "t": random.t(key, 4.0),
    }


def keyed(paths=16):
    return random.key(1), (random.split(random.key(2), paths), np.arange(-3, paths - 3))


@pytest.mark.parametrize(
    ("bits", "partitionable"),
    [(32, True), (32, False), pytest.param(64, True, marks=pytest.mark.slow)],
)
def test_keys_give_the_numbers_that_jax_gives(bits, partitionable):
    with with_width(bits), jax.threefry_partitionable(partitionable):
        compare(draws, *keyed(), rtol=1e-5 if bits == 32 else 1e-12, lanes=(1, 2))


def test_distributions():
    compare(distributions, (), keyed()[1][0], rtol=1e-4, lanes=(1, 2))


def bound(name, *operands, **params):
    """The writer knows the engine's primitives by their names alone."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *avals, **_: avals)
    return primitive.bind(*operands, **params)


def engine_primitives(_, own):
    x, word = bound("in_one_pass", *own)
    roughly = {f: bound("approximate", x, function=f)[0] for f in ("log2", "sqrt", "sin", "cos")}
    return roughly, high_word(0xD2511F53, word)


WORDS = np.linspace(0.1, 3, 4, dtype=np.float32), np.array([0, 1, 2**31, 2**32 - 1], np.uint32)


def test_the_engines_own_primitives():
    roughly, high = per_thread(engine_primitives, (), WORDS)
    np.testing.assert_array_equal(high, WORDS[1].astype(np.uint64) * 0xD2511F53 >> 32)
    for name, found in roughly.items():
        np.testing.assert_allclose(found, getattr(np, name)(WORDS[0]), 1e-6)


def random_program(rng, length, depth=2):
    """A function of two integer vectors of one length. Integers make any difference a fault."""
    steps = [
        lambda a, b: a * b + 1,
        lambda a, b: jnp.where(a > b, a - b, b // 3),
        lambda a, b: a ^ (b >> 2),
        lambda a, b: jnp.roll(a, 1) + b.max(),
        lambda a, b: jnp.cumsum(a[::-1]) - a @ b,
        lambda a, b: a[b % (len(a) + 1)],
        lambda a, b: a.at[b[:2] % (len(a) + 2) - 1].add(b[-2:]),
        lambda a, b: lax.dynamic_update_slice(a, b[:2], (b[2] % len(a),)),
        lambda a, b: jnp.arange(len(a)) * a.argmin() + b,
        lambda a, b: b,
    ]
    if depth:
        f, g = (random_program(rng, 3, depth - 1) for _ in range(2))
        steps += [
            lambda a, b: lax.cond(a[0] % 2 == 0, f, g, a, b),
            lambda a, b: lax.fori_loop(0, b[0] % 3, lambda _, c: (c[1], f(*c)), (a, b))[0],
            lambda a, b: lax.scan(lambda c, k: (g(c, b + k), c[0]), a, b[:2])[1].sum() + a,
        ]
    plan = [(rng.choice(steps), *rng.integers(max(k - 1, 0), k + 2, 2)) for k in range(length)]

    def program(*values):
        for step, i, j in plan:
            values = (*values, step(values[i], values[j]))
        return values[-1] + values[-2]

    return program


@pytest.mark.parametrize(
    ("seed", "length", "lanes"),
    [
        (0, 5, (1, 4)),
        pytest.param(1, 3, (1, 2), marks=pytest.mark.slow),
        pytest.param(2, 19, (8, 32), marks=pytest.mark.slow),
        pytest.param(3, 70, (16, 64), marks=pytest.mark.slow),
    ],
)
def test_random_programs(seed, length, lanes):
    rng = np.random.default_rng(seed)
    programs = [random_program(rng, 6) for _ in range(5)]
    shared, own = (rng.integers(-99, 99, shape, np.int32) for shape in (length, (length, 31)))
    compare(lambda a, b: [program(a, b) for program in programs], shared, own, lanes=lanes)


def wide(shared, own):
    """Of a vector of 37, which fills no whole number of columns, and a matrix of 11 × 37."""
    (matrix, order), (x, k) = shared, own
    outer, rows = jnp.outer(x[:11], x), (x[:11].astype(np.int32) + k) % 11
    with_nan = jnp.where(x == x[k], np.nan, x)
    return {
        "moves": [x[::-1] + x, jnp.concatenate([x[3:], x[:2] * 2, matrix[0], jnp.ones(3)]) + 1],
        "constants": jnp.where(jnp.arange(37) % 3 == 0, x, jnp.stack([np.nan] * 36 + [-0.0])),
        "products": [matrix @ x, x[:11] @ matrix, outer @ outer.T, x[:36].reshape(4, 9) @ x[:9]],
        "reductions": [outer.sum(0), outer.sum(1), (-outer).max(), (x > 0).all(), x[:9].prod()],
        "searches": [x.argmax(), outer.argmin(0), with_nan.argmin(), jnp.cumsum(x)],
        "reads": [x[k], x[order], outer[rows], matrix[rows], lax.dynamic_slice(x + 1, [k], [9])],
        "updates": [x.at[k].add(1), outer.at[k].set(x), x.at[rows].add(x[:11])],
        "loop": lax.while_loop(lambda y: y[0] > 1, lambda y: jnp.roll(y, 1) / 2, x),
    }


@pytest.mark.parametrize(("bits", "lanes"), [(32, (8, 64)), (64, (32,))])
def test_wide_arrays(bits, lanes):
    shared = whole_numbers(11, 37, dtype=f"f{bits // 8}"), np.arange(37) * 5 % 37
    own = whole_numbers(37, 5, dtype=f"f{bits // 8}"), np.array([0, 3, 10, 33, 36])
    with with_width(bits):
        compare(wide, shared, own, lanes=lanes, shortest=8)


def test_copies_weighted_by_bits_and_a_stack_updated_in_turn():
    def path(rows, own):
        def step(t, carry):
            copies, stack, words = carry
            bits = (words[:, None] >> jnp.arange(32, dtype=np.uint32)[None]) & 1
            weights = 2 * bits.reshape(-1)[:100].astype(np.float32)
            copies = jax.vmap(lambda x, w: (x - w * (x @ rows[t]) * rows[t]) % 7)(copies, weights)
            run = lax.dynamic_index_in_dim(stack, t % 6, keepdims=False) + copies[:, 0]
            return copies, lax.dynamic_update_index_in_dim(stack, run, t % 6, 0), words * 69069 + 1

        return lax.fori_loop(0, len(rows), step, (own[0], jnp.zeros((6, 100)), own[1]))

    given = whole_numbers(9, 5), (whole_numbers(100, 5, 2), whole_numbers(4, 2, dtype=np.uint32))
    compare(path, *given, lanes=(None, 64), shortest=8)
    assert "#define LANES 32\n" in text_of(path, *given, lanes=None)


def rotate(_, own):
    return lax.fori_loop(0, own[1], lambda _, x: jnp.roll(x, 1) + x, own[0])


@pytest.mark.parametrize("sync", ["The earlier reads", "The writes"])
def test_the_host_notices_a_missing_sync(sync, monkeypatch):
    write = Lanes.write
    monkeypatch.setattr(Lanes, "write", lambda code, x: write(code, "" if sync in x else x))
    with pytest.raises(AssertionError, match="with 8 lanes"):
        compare(rotate, (), (whole_numbers(8, 2), np.full(2, 3)), lanes=(8,))


def test_the_host_notices_paths_that_were_wrongly_promised_to_keep_together(monkeypatch):
    own = whole_numbers(8, 2), np.arange(2)
    assert "TOGETHER LANES" in text_of(rotate, (), own, lanes=8)
    assert "TOGETHER GROUP" in text_of(lambda n, x: rotate((), (x, n)), 3, own[0], lanes=8)
    monkeypatch.setattr(Lanes, "decides_on", lambda *_: False)
    with pytest.raises(jax.errors.JaxRuntimeError, match="wait at different places"):
        jax.block_until_ready(per_thread(rotate, (), own, lanes=8))


def test_a_matrix_too_large_to_hold_is_passed_so_that_lanes_read_neighbours():
    def path(matrices, x):
        return lax.fori_loop(0, 2, lambda _, x: (matrices[1] @ x + x @ matrices[0]) % 7, x)

    given = (whole_numbers(60, 60), whole_numbers(60, 60)[::-1]), whole_numbers(60, 2)
    compare(path, *given, lanes=(16,))
    (launch,) = jax.make_jaxpr(partial(per_thread, path, lanes=16))(*given).eqns
    assert launch.params["program"].source.transposed == [1]


@pytest.mark.slow
@pytest.mark.parametrize(("function", "given"), [(control, loops), (indexed, indices)])
def test_batched_tangents_of_loops_and_indices(function, given):
    table, (x, *integers) = given()

    def slopes(mapper):
        def slope(tangent):
            return jax.jvp(
                lambda a, x: mapper(function, a, (x, *integers)), (table, x), (tangent, x)
            )

        return jax.tree.leaves(jax.vmap(slope)(jnp.stack([table, table[::-1]])))

    found = jax.jit(partial(slopes, per_thread))()
    expected = jax.jit(partial(slopes, lambda f, *both: jax.vmap(f, (None, -1), -1)(*both)))()
    for a, b in zip(found, expected, strict=True):
        if a.dtype != jax.dtypes.float0:
            np.testing.assert_allclose(a, b, 1e-6)


def text_of(function, shared, own, lanes=1):
    (text,) = list_sources(jax.make_jaxpr(partial(per_thread, function, lanes=lanes))(shared, own))
    return text


def test_known_indices_cost_nothing():
    def swapped(_, x):
        y = 2 * x
        return y.at[jnp.arange(2) * 2].set(y[jnp.arange(2) + 1])

    assert "?" not in text_of(swapped, (), np.ones((3, 2))).split("run(")[1]


@pytest.mark.parametrize(
    "architectures",
    [["sm_90"], pytest.param(["sm_75", "sm_80", "sm_100"], marks=pytest.mark.slow)],
    ids=" ".join,
)
def test_nvrtc_takes_every_primitive(architectures):
    pytest.importorskip("cuda.bindings")
    cases = [(control, *loops()), (draws, *keyed()), (engine_primitives, (), WORDS)]
    for bits in (32, 64):
        cases += [(f, (), float_pairs(bits)) for f in (exact_floats, special_functions)]
        cases += [(integers, (), [[np.ones(2, f"{u}int{bits}")] * 2 for u in ("", "u")])]
    functions, shared, own = zip(*cases, strict=True)

    def everything(shared, own):
        results = jax.tree.leaves([f(a, b) for f, a, b in zip(functions, shared, own, strict=True)])
        return sum(x.sum(dtype=float) for x in results if not is_key(x.dtype))

    with with_width(64):
        text = text_of(everything, shared, jax.tree.map(lambda x: x[..., :2], own))
    for architecture in architectures:
        assert compile_cuda(text, architecture, "cubin").startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("lanes", "architecture"), [(8, "sm_90"), pytest.param(64, "sm_75", marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_nvrtc_takes_the_lanes(lanes, architecture):
    pytest.importorskip("cuda.bindings")
    with with_width(64):
        given = (np.ones((11, 37)), np.arange(37)), (np.ones((37, 2)), np.arange(2))
        text = text_of(wide, *given, lanes=lanes)
    assert compile_cuda(text, architecture, "cubin").startswith(b"\x7fELF")


def test_a_large_matrix_is_read_at_each_use_and_not_spilled():
    pytest.importorskip("cuda.bindings")

    def path(shared, x):
        return lax.fori_loop(0, shared[1], lambda _, x: shared[0] @ (shared[0] @ x), x)

    loop = machine_code(text_of(path, (np.ones((16, 16)), 9), np.ones((16, 2)))).loop
    assert loop["LDG"] == 2 * 256 // 4 and loop["LDL"] + loop["STL"] < 8, loop


def test_a_loop_costs_no_more_than_its_work():
    pytest.importorskip("cuda.bindings")

    def path(shared, own):
        (rate, table, steps), multiplier = shared, np.uint32(2**32 - 5)

        def step(t, carry):
            x, word = carry
            a, b, c, d = lax.dynamic_index_in_dim(table, t, keepdims=False)
            return ((x * rate + a) * b + c) * d, (
                high_word(2**32 - 5, word) ^ word * multiplier
            ) >> 3

        return lax.fori_loop(np.uint32(0), steps, step, own)

    code = machine_code(text_of(path, (0.5, np.ones((64, 4)), np.uint32(9)), WORDS))
    # Six operations and a load, three for its address, and the count, its test and the branch.
    assert code.loop["LDG"] == 1 and 7 < code.loop.total() <= 13, code.loop
    assert 8 <= code.registers <= 32
