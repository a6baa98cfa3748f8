"""The peer on a GPU: hand-written CUDA C with cuRAND's Philox, fast math and a thread a path.

It keeps no statistics and no compensated sums. It needs CuPy and nvcc.
"""

from collections.abc import Callable
from string import Template
from typing import Any

import numpy as np

from .contenders import constants
from .workloads import Workload

OPTIONS = ("--use_fast_math",)
_BLOCK = 64
_SOURCE = Template(r"""
#include <curand_kernel.h>
constexpr int P = $p;
__constant__ float H[P][P], L[2 * P][2 * P];

struct Path { float theta[P], z[P], sum[P]; };

__device__ __forceinline__ void step(Path& x, const float* normals, float2 rates) {
    float noise[2 * P], slope[P];
    #pragma unroll
    for (int i = 0; i < 2 * P; i++) {
        noise[i] = $correlated ? L[i][i] * normals[i] : normals[i];
        #pragma unroll
        for (int j = 0; j < i; j++) if ($correlated) noise[i] += L[i][j] * normals[j];
    }
    #pragma unroll
    for (int i = 0; i < P; i++) {
        slope[i] = noise[i] + x.z[i];
        if ($log_cosh) slope[i] += tanhf(x.theta[i]);
        #pragma unroll
        for (int j = 0; j < P; j++) slope[i] += H[i][j] * x.theta[j];
    }
    #pragma unroll
    for (int i = 0; i < P; i++) {
        x.sum[i] += x.theta[i] -= rates.x * slope[i];
        x.z[i] += rates.y * (noise[P + i] - x.z[i]);
    }
}

// Row 0 of the schedule is (0, 1), which only draws z_1. Two steps share each draw of four.
extern "C" __global__ void run(
    const float2* __restrict__ schedule, int pairs, int paths, float* out
) {
    int path = blockIdx.x * blockDim.x + threadIdx.x;
    if (path >= paths) return;
    curandStatePhilox4_32_10_t generator;
    curand_init(0, path, 0, &generator);
    Path x = {};
    #pragma unroll 1
    for (int k = 0; k < pairs; k++) {
        float4 drawn[P];
        #pragma unroll
        for (int i = 0; i < P; i++) drawn[i] = curand_normal4(&generator);
        step(x, (const float*)drawn, schedule[2 * k]);
        step(x, (const float*)drawn + 2 * P, schedule[2 * k + 1]);
    }
    #pragma unroll
    for (int i = 0; i < P; i++) {
        out[i * paths + path] = x.theta[i];
        out[(P + i) * paths + path] = x.sum[i] / (2 * pairs);
    }
}
""")


def source(workload: Workload) -> str:
    flags = {"correlated": workload.factor is not None, "log_cosh": workload.log_cosh}
    return _SOURCE.substitute(p=workload.p, **{name: int(flag) for name, flag in flags.items()})


def program(workload: Workload) -> Callable[[], Any]:
    """A call gives θ_T stacked on θ̄_T, on the card, with shape (2, p, paths). T must be even."""
    import cupy

    H, factor, schedule = constants(workload)
    module = cupy.RawModule(code=source(workload), backend="nvcc", options=OPTIONS)
    for name, matrix in {"H": H, "L": factor}.items():
        if matrix is not None:
            cupy.ndarray(matrix.shape, "f4", module.get_global(name)).set(matrix)
    rows = cupy.asarray(np.vstack([[0, 1], schedule]), "f4")
    out, kernel = cupy.empty((2, workload.p, workload.paths), "f4"), module.get_function("run")
    sizes = np.int32(workload.steps // 2), np.int32(workload.paths)

    def run() -> Any:
        kernel((-(-workload.paths // _BLOCK),), (_BLOCK,), (rows, *sizes, out))
        cupy.cuda.runtime.deviceSynchronize()
        return out

    return run
