"""The wide workloads, and their peers on a GPU: hand-written CUDA C with a thread group a path.

Like `curand`'s, they have fast math and no compensated sums, and need CuPy and nvcc.
"""

from collections.abc import Callable
from string import Template
from typing import Any

import numpy as np

from .contenders import constants
from .curand import OPTIONS
from .row_workloads import ALPHA, D, Regression
from .workloads import WORKLOADS, Workload

_STUDY = {"steps": 100_000, "paths": 1000}
WIDE: dict[str, Any] = {
    "W4": WORKLOADS["W4"]._replace(**_STUDY),
    "W5, p = 100": Regression(100, **_STUDY),
    "W5, p = 800": Regression(800, **_STUDY),
    "the sandwich, p = 20": Regression(20, intervals="sandwich", **_STUDY),
}

# A schedule has two numbers for each time. Those of t = 1 leave θ where it is.
_HEAD = r"""
#include <curand_kernel.h>
#define FOR(i, n) _Pragma("unroll") for (int i = 0; i < (n); i++)
constexpr int P = $p, THREADS = $threads, KEPT = $kept;

struct Four {
    float at[4];
    Four() = default;
    __device__ Four(float4 x) { at[0] = x.x, at[1] = x.y, at[2] = x.z, at[3] = x.w; }
};
"""

_QUADRATIC = r"""
static_assert(P == THREADS && P == 32, "a warp has one coordinate in each thread");

extern "C" __global__ void __launch_bounds__(THREADS) run(
    const float* __restrict__ H, const float4* __restrict__ schedule, int quads, float* out
) {
    __shared__ __align__(16) float thetas[2][P];  // Taking turns spares a second sync.
    const int i = threadIdx.x, path = blockIdx.x;
    curandStatePhilox4_32_10_t generator;
    curand_init(0, path * THREADS + i, 0, &generator);
    float row[P], theta = 0, z = 0, total = 0;
    FOR(j, P) row[j] = H[i * P + j];
    #pragma unroll 1
    for (int quad = 0; quad < quads; quad++) {
        Four xi = curand_normal4(&generator), eps = curand_normal4(&generator);
        Four eta = schedule[2 * quad], gain = schedule[2 * quad + 1];
        FOR(k, 4) {
            thetas[k % 2][i] = theta;
            __syncwarp();
            float even = xi.at[k], odd = z;
            FOR(j, P / 2) {
                even += row[2 * j] * thetas[k % 2][2 * j];
                odd += row[2 * j + 1] * thetas[k % 2][2 * j + 1];
            }
            theta -= eta.at[k] * (even + odd);
            total += theta;
            z += gain.at[k] * (eps.at[k] - z);
        }
    }
    float* kept = out + (path * P + i) * KEPT;
    kept[0] = total, kept[1] = theta;
}
"""

_LOGISTIC = r"""
constexpr bool SANDWICH = $sandwich;
constexpr int SHARE = (P + THREADS - 1) / THREADS, WARPS = THREADS / 32;
static_assert(!SANDWICH || P <= 32, "a thread has one row of each matrix");

// Gives every thread the sums of a and b over the group.
__device__ __forceinline__ void add_up(float& a, float& b, float2* partial) {
    FOR(k, 5) a += __shfl_xor_sync(~0u, a, 1 << k), b += __shfl_xor_sync(~0u, b, 1 << k);
    if (WARPS == 1) return;
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = {a, b};
    __syncthreads();
    a = partial[0].x, b = partial[0].y;
    FOR(k, WARPS - 1) a += partial[k + 1].x, b += partial[k + 1].y;
}

extern "C" __global__ void __launch_bounds__(THREADS) run(
    const float* __restrict__ star, const float4* __restrict__ schedule, int quads, float* out
) {
    __shared__ __align__(16) float2 partial[2][WARPS];  // Taking turns spares a second sync.
    __shared__ __align__(16) float xs[2][32];
    const int lane = threadIdx.x, path = blockIdx.x;
    curandStatePhilox4_32_10_t for_x, for_y;
    curand_init(0, path * THREADS + lane, 0, &for_x);
    curand_init(1, path, 0, &for_y);
    // For each coordinate: the sum of its errors, and then the interval's own sums.
    float truth[SHARE], error[SHARE], sums[SHARE][KEPT] = {};
    FOR(i, SHARE) {
        truth[i] = i * THREADS + lane < P ? star[i * THREADS + lane] : 0;
        error[i] = -truth[i];
    }
    #pragma unroll 1
    for (int quad = 0; quad < quads; quad++) {
        Four x[SHARE], u = curand_uniform4(&for_y);
        Four eta = schedule[2 * quad], t = schedule[2 * quad + 1];
        FOR(i, SHARE) x[i] = curand_normal4(&for_x);
        if ((SHARE - 1) * THREADS + lane >= P) x[SHARE - 1] = make_float4(0, 0, 0, 0);
        FOR(k, 4) {
            float index = 0, shift = 0;
            FOR(i, SHARE) index += x[i].at[k] * truth[i], shift += x[i].at[k] * error[i];
            add_up(index, shift, partial[k % 2]);
            float chance = 1 / (1 + expf(-index - shift));
            float residual = chance - (u.at[k] * (1 + expf(-index)) < 1);
            FOR(i, SHARE) {
                error[i] -= eta.at[k] * residual * x[i].at[k];
                float total = sums[i][0] += error[i];
                if (!SANDWICH) sums[i][1] += total * total, sums[i][2] += t.at[k] * total;
            }
            if (SANDWICH) {
                xs[k % 2][lane] = x[0].at[k];
                __syncwarp();
                float for_H = chance * (1 - chance) * x[0].at[k];
                float for_S = residual * residual * x[0].at[k];
                FOR(j, KEPT / 2) {
                    sums[0][1 + 2 * j] += for_H * xs[k % 2][j];
                    sums[0][2 + 2 * j] += for_S * xs[k % 2][j];
                }
            }
        }
    }
    FOR(i, SHARE) FOR(k, KEPT) {
        int coordinate = i * THREADS + lane;
        if (coordinate < P) out[(path * P + coordinate) * KEPT + k] = sums[i][k];
    }
}
"""


def _count_threads(workload: Any) -> int:
    return 32 if workload.p <= 256 else 128


def _count_kept(workload: Any) -> int:
    """How many numbers the peer returns for each coordinate."""
    if isinstance(workload, Workload):
        return 2
    return 1 + 2 * workload.p if workload.intervals == "sandwich" else 3


def source(workload: Any) -> tuple[str, int]:
    """The peer's text, and its threads for a path."""
    text = _HEAD + (_QUADRATIC if isinstance(workload, Workload) else _LOGISTIC)
    sandwich = int(getattr(workload, "intervals", None) == "sandwich")
    sizes = {"p": workload.p, "threads": _count_threads(workload), "kept": _count_kept(workload)}
    return Template(text).substitute(sizes, sandwich=sandwich), sizes["threads"]


def list_inputs(workload: Any) -> list[np.ndarray]:
    """H or θ*, and the schedule, whose shape is (quads, 2, 4). T must be a multiple of 4."""
    if isinstance(workload, Workload):
        problem, _, rates = constants(workload)
        schedule = np.vstack([[0, 1], rates])
    else:
        problem, t = workload.truth, np.arange(1.0, workload.steps + 1)
        schedule = np.column_stack([np.append(0, D * t[:-1] ** -ALPHA), t])
    by_quad = schedule.reshape(-1, 4, 2).swapaxes(1, 2)
    return [np.ascontiguousarray(x, "f4") for x in (problem, by_quad)]


def program(workload: Any) -> Callable[[], Any]:
    """A call gives an array of shape (paths, p, k) on the card. Entry 0 of k is Σ (θ_t − θ*)."""
    import cupy

    text, threads = source(workload)
    kernel = cupy.RawModule(code=text, backend="nvcc", options=OPTIONS).get_function("run")
    inputs = [*map(cupy.asarray, list_inputs(workload)), np.int32(workload.steps // 4)]
    out = cupy.empty((workload.paths, workload.p, _count_kept(workload)), "f4")

    def run() -> Any:
        kernel((workload.paths,), (threads,), (*inputs, out))
        cupy.cuda.runtime.deviceSynchronize()
        return out

    return run
