"""The joint innovations Z_t = (ξ_t, ε_t)."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ..core import inputs
from ..core.arrays import (
    Array,
    Key,
    MatrixLike,
    PyTree,
    Scalar,
    ScalarLike,
    Vector,
    cast,
    is_traced,
)
from ..core.inputs import Size, find_common_size, list_sizes
from .covariance import (
    JointFactor,
    as_covariance,
    is_semidefinite,
    joint_covariance,
    nan_if_indefinite,
)
from .parts import Part, describes
from .rng import make_fixed_key

CHANNEL_XI, CHANNEL_EPS = 0, 1
# What the simulation calls before `innovation`, and the covariances that the theory reads.
_BEHAVIOUR = ("covariances", "prepare", "draw")


class Stream(Protocol):
    """The random numbers that a `Noise` draws from, for a few steps of one path.

    Each method returns a list with one entry for each step.
    """

    def normal(self, channel: int, size: int) -> list[Float[jax.Array, " size"]]:
        """Draw standard normals.

        Args:
            channel: the number of an independent sequence in the stream: 0 for ξ, and 1 for ε. Use
                each once.
            size: how many numbers for each step.

        Returns:
            An array of shape (size,) for each step.
        """

    def signs(self, channel: int, size: int) -> list[Float[jax.Array, " size"]]:
        """Draw −1 or 1, with equal probability.

        Args:
            channel: the number of an independent sequence in the stream: 0 for ξ, and 1 for ε. Use
                each once.
            size: how many numbers for each step.

        Returns:
            An array of shape (size,) for each step.
        """

    def student_t(self, channel: int, size: int, df: ScalarLike) -> list[Float[jax.Array, " size"]]:
        """Draw from Student's t distribution, whose variance is df / (df − 2).

        Args:
            channel: the number of an independent sequence in the stream: 0 for ξ, and 1 for ε. Use
                each once.
            size: how many numbers for each step.
            df: the degrees of freedom.

        Returns:
            An array of shape (size,) for each step.
        """

    def keys(self, channel: int) -> list[Key]:
        """Draw JAX keys, for any other distribution. This is slower than the other methods.

        Args:
            channel: the number of an independent sequence in the stream: 0 for ξ, and 1 for ε. Use
                each once.

        Returns:
            A key for each step.
        """


class _BlankStream(NamedTuple):
    """One step's stream for a rehearsal, with nothing random in it.

    Each method and channel leaves another trace, so that a change of either shows in the digest.
    """

    value: Array

    def normal(self, channel: int, size: int) -> list[jax.Array]:
        return [jnp.full(size, self.value + channel, jnp.float32)]

    def signs(self, channel: int, size: int) -> list[jax.Array]:
        return [jnp.sign(x) for x in self.normal(channel, size)]

    def student_t(self, channel: int, size: int, df: ScalarLike) -> list[jax.Array]:
        return [x * jnp.asarray(df, x.dtype) for x in self.normal(channel, size)]

    def keys(self, channel: int) -> list[Key]:
        return [make_fixed_key(channel)]


class Noise(Part):
    """The base class of the innovations (ξ_t, ε_t).

    Subclass it and write `prepare`, `draw` and `innovation`. It is simpler to subclass
    `IndependentNoise`, or to give a function to `SampledNoise`.

    Args:
        S: Cov(ξ), of shape (p, p), or a number for that multiple of I.
        Q: Cov(ε), of shape (q, q), or a number for that multiple of I.
        C0: Cov(ξ, ε), of shape (p, q). A number stands for that multiple of I, and needs p = q
            unless it is 0.

    Raises:
        ValueError: if the shapes disagree, or the joint covariance is not positive semidefinite.
    """

    # They are arrays, or None if a `SampledNoise` states none. Type checkers would take a narrower
    # type for that of a subclass's arguments, which may be numbers and lists.
    S: Any = 1.0
    Q: Any = 1.0
    C0: Any = 0.0

    _pinned_methods: ClassVar[tuple[str, ...]] = "prepare", "draw", "innovation", "covariances"

    def __init__(self, S: MatrixLike = 1.0, Q: MatrixLike = 1.0, C0: MatrixLike = 0.0) -> None:
        self.S = as_covariance("S", S)
        self.Q = as_covariance("Q", Q)
        self.C0 = inputs.as_numbers("C0", C0, 0, 2)
        # The problem is not known yet, so a size that is left open is taken to equal the other.
        sizes = self.sizes()
        p = find_common_size(sizes, "p", default=find_common_size(sizes, "q", default=1))
        q = find_common_size(sizes, "q", default=p)
        self.check_fits(p, q)
        joint = joint_covariance(self.S, self.Q, self.C0, p, q)
        if not is_traced(joint) and not is_semidefinite(joint):
            raise ValueError(
                "C0 is too large for S and Q: the joint covariance has the eigenvalue "
                f"{np.linalg.eigvalsh(joint)[0]:.3g}; shrink C0, or enlarge S or Q"
            )

    def sizes(self) -> list[Size]:
        return (
            list_sizes("noise.S", self.S, "pp")
            + list_sizes("noise.Q", self.Q, "qq")
            + list_sizes("noise.C0", self.C0, "pq")
        )

    def sampled_sizes(self, theta: jax.ShapeDtypeStruct) -> list[Size]:
        """Return the sizes that show only once p is known."""
        return []

    def check_fits(self, p: int, q: int) -> None:
        """Refuse a C0 that is a number other than 0, if p and q differ."""
        if p != q and np.shape(self.C0) == () and not is_traced(self.C0) and self.C0:
            raise ValueError(
                f"C0 is the number {self.C0:g}, but ξ has {p} entries and ε has {q}; "
                f"give a {p}×{q} matrix"
            )

    def covariances(self, p: int, q: int) -> tuple[Array, Array, Array]:
        """Return S, Q and C0 as matrices."""
        joint = nan_if_indefinite(joint_covariance(self.S, self.Q, self.C0, p, q))
        return joint[:p, :p], joint[p:, p:], joint[:p, p:]

    @describes(*_BEHAVIOUR, "innovation", "unit_variates")
    def is_iid(self) -> bool:
        """Whether the innovations are i.i.d. and centred, with the covariances S, Q and C0."""
        return False

    @describes(*_BEHAVIOUR)
    def is_sampled(self) -> bool:
        """Whether `innovation` draws from one key. S, Q and C0 are then unchecked."""
        return False

    def has_fourth_moments(self) -> Array | bool:
        """Whether the fourth moments may be finite. Where that is unknown, it is True."""
        return True

    @abstractmethod
    def prepare(self, p: int, q: int) -> PyTree:
        """Compute, once for a run, the constants that `innovation` needs.

        Args:
            p: the size of θ.
            q: the size of ε.

        Returns:
            Any pytree of numbers, or None.
        """

    @abstractmethod
    def draw(self, stream: Stream, p: int, q: int) -> list[PyTree]:
        """Draw the random input of `innovation`.

        Args:
            stream: the source of random numbers.
            p: the size of θ.
            q: the size of ε.

        Returns:
            A list with one pytree for each step that the stream covers.
        """

    @abstractmethod
    def innovation(
        self, prepared: PyTree, draw: PyTree, t: Scalar, theta: Vector
    ) -> tuple[Vector, Float[jax.Array, " q"]]:
        """Compute the innovations of one path at one time.

        Args:
            prepared: from `prepare`.
            draw: this step's entry from `draw`.
            t: the time, as a float. It starts at 1.
            theta: the latest iterate, of shape (p,): θ_{t−1}, or θ_1 at t = 1.

        Returns:
            ξ_t, of shape (p,), and ε_t, of shape (q,).
        """

    def _rehearse(self, t: Scalar, theta: Vector, eps: Vector) -> None:
        p, q = len(theta), len(eps)
        prepared = cast(self.prepare(p, q), t.dtype)
        draws = self.draw(_BlankStream(t), p, q)
        self.innovation(prepared, draws[0], t, theta)
        if self.S is not None:
            self.covariances(p, q)


class IndependentNoise(Noise):
    """The base class of i.i.d. innovations: a Cholesky factor times variates of variance 1.

    Subclass it and write `unit_variates`.

    Args:
        S: Cov(ξ), of shape (p, p), or a number for that multiple of I.
        Q: Cov(ε), of shape (q, q), or a number for that multiple of I.
        C0: Cov(ξ, ε), of shape (p, q). A number stands for that multiple of I, and needs p = q
            unless it is 0.

    Raises:
        ValueError: if the shapes disagree, or the joint covariance is not positive semidefinite.
    """

    _pinned_methods: ClassVar[tuple[str, ...]] = *Noise._pinned_methods, "unit_variates"

    @abstractmethod
    def unit_variates(
        self, stream: Stream, channel: int, size: int
    ) -> list[Float[jax.Array, " size"]]:
        """Draw independent variates with mean 0 and variance 1.

        Args:
            stream: the source of random numbers.
            channel: pass it on to the stream.
            size: how many numbers for each step.

        Returns:
            An array of shape (size,) for each step that the stream covers.
        """

    def is_iid(self) -> bool:
        return True

    def prepare(self, p: int, q: int) -> JointFactor:
        return JointFactor.from_covariances(self.S, self.Q, self.C0, p, q)

    def draw(self, stream: Stream, p: int, q: int) -> list[PyTree]:
        for_xi = self.unit_variates(stream, CHANNEL_XI, p)
        for_eps = self.unit_variates(stream, CHANNEL_EPS, q)
        return list(zip(for_xi, for_eps, strict=True))

    def innovation(self, prepared: JointFactor, draw: PyTree, t: Scalar, theta: Vector) -> tuple:
        for_xi, for_eps = draw
        return prepared.correlate(for_xi.astype(theta.dtype), for_eps.astype(theta.dtype))


class GaussianNoise(IndependentNoise):
    """Jointly Gaussian innovations.

    Args:
        S: Cov(ξ), of shape (p, p), or a number for that multiple of I.
        Q: Cov(ε), of shape (q, q), or a number for that multiple of I.
        C0: Cov(ξ, ε), of shape (p, q). A number stands for that multiple of I, and needs p = q
            unless it is 0.

    Raises:
        ValueError: if the shapes disagree, or the joint covariance is not positive semidefinite.
    """

    def unit_variates(self, stream: Stream, channel: int, size: int) -> list[jax.Array]:
        return stream.normal(channel, size)


class RademacherNoise(IndependentNoise):
    """Independent random signs, mixed to have the stated covariance.

    Args:
        S: Cov(ξ), of shape (p, p), or a number for that multiple of I.
        Q: Cov(ε), of shape (q, q), or a number for that multiple of I.
        C0: Cov(ξ, ε), of shape (p, q). A number stands for that multiple of I, and needs p = q
            unless it is 0.

    Raises:
        ValueError: if the shapes disagree, or the joint covariance is not positive semidefinite.
    """

    def unit_variates(self, stream: Stream, channel: int, size: int) -> list[jax.Array]:
        return stream.signs(channel, size)


class StudentTNoise(IndependentNoise):
    """Independent Student-t variates, mixed to have the stated covariance.

    Args:
        S: Cov(ξ), of shape (p, p), or a number for that multiple of I.
        Q: Cov(ε), of shape (q, q), or a number for that multiple of I.
        C0: Cov(ξ, ε), of shape (p, q). A number stands for that multiple of I, and needs p = q
            unless it is 0.
        df: the degrees of freedom, above 2. At 4 or less, some standard errors do not exist.

    Raises:
        ValueError: if `df` is 2 or less, the shapes disagree, or the joint covariance is not
            positive semidefinite.
    """

    df: Array = eqx.field(kw_only=True)

    def __init__(
        self, S: MatrixLike = 1.0, Q: MatrixLike = 1.0, C0: MatrixLike = 0.0, *, df: ScalarLike
    ) -> None:
        super().__init__(S, Q, C0)
        self.df = inputs.as_scalar("df", df, above=2)

    def has_fourth_moments(self) -> Array:
        return self.df > 4

    def unit_variates(self, stream: Stream, channel: int, size: int) -> list[jax.Array]:
        scale = jnp.sqrt(1 - 2 / self.df)  # A t variate has the variance df / (df − 2).
        return [scale * variates for variates in stream.student_t(channel, size, self.df)]


class SampledNoise(Noise):
    """Innovations from your own function.

    The simulation ignores S, Q and C0. State their values at θ* if you want the theory.

    Args:
        sampler: `sampler(key, t, theta)` returns ξ_t, of shape (p,), and ε_t, of shape (q,).
            `theta` is the latest iterate: θ_{t−1}, whose update uses ξ_t, or θ_1 at t = 1.
        S: Cov(ξ), of shape (p, p), or a number for that multiple of I.
        Q: Cov(ε), of shape (q, q), or a number for that multiple of I.
        C0: Cov(ξ, ε), of shape (p, q). A number stands for that multiple of I, and needs p = q
            unless it is 0.

    Raises:
        ValueError: if only one of S and Q is given, or they are not valid covariances.
    """

    sampler: Callable = eqx.field(kw_only=True)

    def __init__(
        self,
        sampler: Callable,
        S: MatrixLike | None = None,
        Q: MatrixLike | None = None,
        C0: MatrixLike = 0.0,
    ) -> None:
        self.sampler = inputs.as_function("sampler", sampler)
        if (S is None) != (Q is None):
            raise ValueError("S and Q describe the sampler together; give both, or neither")
        if S is None or Q is None:
            self.S = self.Q = self.C0 = None
        else:
            super().__init__(S, Q, C0)

    def is_sampled(self) -> bool:
        return True

    def prepare(self, p: int, q: int) -> None:
        return None

    def draw(self, stream: Stream, p: int, q: int) -> list[PyTree]:
        return stream.keys(CHANNEL_XI)

    def sampled_sizes(self, theta: jax.ShapeDtypeStruct) -> list[Size]:
        def sample(theta: Vector) -> tuple:
            return self.innovation(None, jax.random.key(0), jnp.ones((), theta.dtype), theta)

        _, eps = jax.eval_shape(sample, theta)
        return list_sizes("the sampler's eps", eps, "q")

    def check_fits(self, p: int, q: int) -> None:
        if self.C0 is not None:
            super().check_fits(p, q)

    def innovation(self, prepared: None, draw: PyTree, t: Scalar, theta: Vector) -> tuple:
        pair = self.sampler(draw, t, theta)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError("noise.sampler does not return a pair; make it return (xi, eps)")
        xi, eps = (jnp.atleast_1d(inputs.as_result("noise.sampler", x, theta.dtype)) for x in pair)
        inputs.check_output("noise.sampler's xi", xi, theta.shape)
        inputs.check_output("noise.sampler's eps", eps, (eps.size,))
        return xi, eps
