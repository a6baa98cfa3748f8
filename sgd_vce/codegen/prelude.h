// What every kernel starts with. NVRTC and a host's C++ compiler both take it, with no headers.
// The functions give XLA's results where C leaves them undefined. Constants fold their guards away.
typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

// The first branch is for a card. The second gives the same names on a host.
#ifdef __CUDACC__
#define INLINE __device__ __forceinline__
// Without the 1, the assembler saves registers at the cost of instructions, or of spills.
#define KERNEL(group_size) extern "C" __global__ void __launch_bounds__(group_size, 1)
#define EACH_THREAD(T, count) T thread = (T)blockIdx.x * blockDim.x + threadIdx.x; if (thread < count)
// XLA aligns its buffers. A compiler that knows so loads four numbers at a time.
#define ALIGNED(pointer) __builtin_assume_aligned(pointer, 16)
#define MATH(name) name
#define APPROXIMATE(name, instruction) \
  INLINE f32 approximate_##name(f32 x) { \
    f32 y; asm(instruction ".approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; \
  }

// These hide from the optimiser what it would make slower.
INLINE u64 wide_product(u32 a, u32 b) { u64 c; asm("mul.wide.u32 %0, %1, %2;" : "=l"(c) : "r"(a), "r"(b)); return c; }
// The optimiser cannot see through this, so it keeps x in a register and does not compute it again.
INLINE u32 kept(u32 x) { asm volatile("" : "+r"(x)); return x; }
// Always 0: the top bit of the multiprocessor's number. The assembler must read that again each time.
INLINE u32 unknown_zero() { u32 x; asm volatile("mov.u32 %0, %%smid;" : "=r"(x)); return x >> 31; }
#else
#define INLINE static inline
#define KERNEL(group_size) static void
#define EACH_THREAD(T, count) for (T thread = 0; thread < count; thread++)
#define ALIGNED(pointer) pointer
#define MATH(name) __builtin_##name
#define APPROXIMATE(name, instruction) \
  INLINE f32 approximate_##name(f32 x) { return __builtin_##name##f(x); }

INLINE u64 wide_product(u32 a, u32 b) { return (u64)a * b; }
INLINE u32 kept(u32 x) { return x; }
INLINE u32 unknown_zero() { return 0; }

// What CUDA has built in.
INLINE int __popcll(u64 x) { return __builtin_popcountll(x); }
INLINE int __clzll(u64 x) { return x ? __builtin_clzll(x) : 64; }
INLINE f32 rsqrtf(f32 x) { return 1 / __builtin_sqrtf(x); }
INLINE f64 rsqrt(f64 x) { return 1 / __builtin_sqrt(x); }
INLINE f64 erfinv(f64 x) {  // Winitzki's approximation, then Halley's method
  f64 a = __builtin_fabs(x), w = __builtin_log1p(-a) + __builtin_log1p(a), t = 4.3307 + w / 2;
  if (a == 1) return x * __builtin_inf();
  f64 y = a < 0.01 ? a : __builtin_sqrt(__builtin_sqrt(t * t - w / 0.147) - t);
  for (int k = 0; k < 4; k++) {
    f64 excess = a < 0.5 ? __builtin_erf(y) - a : 1 - a - __builtin_erfc(y);
    f64 newton = excess * 0.886226925452758 * __builtin_exp(y * y);
    y -= newton / (1 + y * newton);
  }
  return __builtin_copysign(y, x);
}
INLINE f32 erfinvf(f32 x) { return erfinv(x); }
#endif

APPROXIMATE(log2, "lg2")
APPROXIMATE(sqrt, "sqrt")
APPROXIMATE(sin, "sin")
APPROXIMATE(cos, "cos")

template <class To, class From> INLINE To bit_cast(From x) {
  union { From from; To to; } both;
  both.from = x;
  return both.to;
}

INLINE u32 low(u64 x) { return x; }
INLINE u32 high(u64 x) { return x >> 32; }

// The maximum and the minimum, in which a NaN wins.
template <class T> INLINE T larger(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T smaller(T a, T b) { return a < b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800
INLINE f32 larger(f32 a, f32 b) { f32 c; asm("max.NaN.f32 %0, %1, %2;" : "=f"(c) : "f"(a), "f"(b)); return c; }
INLINE f32 smaller(f32 a, f32 b) { f32 c; asm("min.NaN.f32 %0, %1, %2;" : "=f"(c) : "f"(a), "f"(b)); return c; }
#endif

// A float as an integer: NaN gives 0, and one that is out of range gives the nearer end.
template <class To, class From> INLINE To saturated(From x, To least, To most) {
  return x != x ? 0 : x <= (From)least ? least : x >= (From)most ? most : (To)x;
}
#ifdef __CUDACC__
INLINE i32 saturated(f32 x, i32, i32) { return __float2int_rz(x); }
INLINE u32 saturated(f32 x, u32, u32) { return __float2uint_rz(x); }
#endif

// Integers in the order of the floats, from -NaN through -0 and 0 to NaN.
INLINE i32 rank(f32 x) { i32 n = bit_cast<i32>(x); return n < 0 ? n ^ (i32)(~0u >> 1) : n; }
INLINE i64 rank(f64 x) { i64 n = bit_cast<i64>(x); return n < 0 ? n ^ (i64)(~0ull >> 1) : n; }

INLINE u32 rotated(u32 x, int by) { return x << by | x >> (32 - by); }

// Threefry-2x32 with 20 rounds (Salmon et al., 2011). The first word of the result is the low one.
INLINE u64 threefry(u32 k0, u32 k1, u32 x, u32 y) {
  u32 k2 = k0 ^ k1 ^ 0x1BD11BDAu;
#define ROUND(by) x += y; y = rotated(y, by) ^ x;
#define ODD ROUND(13) ROUND(15) ROUND(26) ROUND(6)
#define EVEN ROUND(17) ROUND(29) ROUND(16) ROUND(24)
  x += k0; y += k1;
  ODD x += k1; y += k2 + 1;
  EVEN x += k2; y += k0 + 2;
  ODD x += k0; y += k1 + 3;
  EVEN x += k1; y += k2 + 4;
  ODD x += k2; y += k0 + 5;
  return (u64)y << 32 | x;
}
