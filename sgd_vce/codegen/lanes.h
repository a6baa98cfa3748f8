// What follows the prelude where several threads, or lanes, share a path. The text first defines:
//   LANES     the threads of one path
//   GROUP     the threads of a group, which is one warp or one path
//   TOGETHER  the threads that reach each SYNC and SWAP together: a group, or else one path
//   SCRATCH   the bytes of shared memory for one path
#ifdef __CUDACC__
#define TABLE __device__ const
#define EACH_LANE(groups) \
  __shared__ __align__(16) char shared[GROUP / LANES * SCRATCH]; \
  u32 group = blockIdx.x, member = threadIdx.x % GROUP;

#if TOGETHER < 32
#define MASK (((1u << LANES) - 1) << (member / LANES * LANES))
#else
#define MASK 0xffffffffu
#endif
#if LANES > 32
#define SYNC() __syncthreads()
#else
#define SYNC() __syncwarp(MASK)
#endif
// The x of the lane whose number differs in this bit, which is below 32.
#define SWAP(x, bit) __shfl_xor_sync(MASK, x, bit)

// Fused with a product, a + b and b + a would differ, and two lanes would disagree on a sum.
INLINE f32 add_unfused(f32 a, f32 b) { return __fadd_rn(a, b); }
INLINE f64 add_unfused(f64 a, f64 b) { return __dadd_rn(a, b); }
#else
// On a host each thread of a group is a coroutine, which runs alone until it must wait. Paths take
// their lanes forwards and backwards in turn, so a missing SYNC gives stale numbers to some path.
#undef _FORTIFY_SOURCE  // It forbids a jump to another stack.
#define _XOPEN_SOURCE 700
#include <setjmp.h>
#include <ucontext.h>

#define TABLE static const
#define EACH_LANE(groups) Launch{groups} = [&](u32 group, u32 member, char* shared)
#define SYNC() wait_at(__LINE__)
#define SWAP(x, bit) swap_at(__LINE__, x, bit)
#define NOT_INLINE static __attribute__((noinline))

static thread_local struct {
  void *body, (*call_body)();
  u32 group, member;  // the thread that is running
  jmp_buf scheduler, threads[GROUP];  // Unlike swapcontext, a jump makes no system call.
  int lines[GROUP];  // where each thread waits, or 0 once it has ended
  u64 mail[GROUP][2], swaps[GROUP];
  alignas(16) char shared[GROUP / LANES * SCRATCH];
  bool would_hang;
} team;

NOT_INLINE void wait_at(int line) {
  team.lines[team.member] = line;
  if (!_setjmp(team.threads[team.member])) _longjmp(team.scheduler, 1);
}

template <class T> NOT_INLINE T swap_at(int line, T x, int bit) {
  int box = team.swaps[team.member]++ % 2;  // The other box may not have been read yet.
  __builtin_memcpy(&team.mail[team.member][box], &x, sizeof x);
  wait_at(line);
  __builtin_memcpy(&x, &team.mail[team.member ^ bit][box], sizeof x);
  return x;
}

static void serve_groups() {
  for (;;) wait_at(0), team.call_body();
}

NOT_INLINE void create_thread(u32 member, char* stack, u64 bytes) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack, context.uc_stack.ss_size = bytes, context.uc_link = 0;
  makecontext(&context, serve_groups, 0);
  team.member = member, team.swaps[member] = 0;
  if (!_setjmp(team.scheduler)) setcontext(&context);
}

NOT_INLINE void resume_thread(u32 member) {
  team.member = member;
  if (!_setjmp(team.scheduler)) _longjmp(team.threads[member], 1);
}

static void run_group() {
  __builtin_memset(team.shared, 255, sizeof team.shared);  // NaN, until it is written
  for (bool first = true, waiting = true; waiting && !team.would_hang; first = false) {
    for (u32 k = 0; k < GROUP; k++) {
      u32 member = (team.group + k / LANES) % 2 ? k ^ (LANES - 1) : k;
      if (first || team.lines[member]) resume_thread(member);
    }
    waiting = false;
    for (u32 k = 0; k < GROUP; k++) {
      waiting |= team.lines[k] != 0;
      team.would_hang |= team.lines[k] != team.lines[k / TOGETHER * TOGETHER];
    }
  }
}

// Assigning a thread's body to this runs all the groups.
struct Launch {
  u32 groups;
  template <class Body> void operator=(Body body) {
    const u64 bytes = 1 << 19;
    char* stacks = new char[GROUP * bytes];
    team.body = &body, team.would_hang = false;
    team.call_body = [] { (*(Body*)team.body)(team.group, team.member, team.shared); };
    for (u32 k = 0; k < GROUP; k++) create_thread(k, stacks + k * bytes, bytes);
    for (team.group = 0; team.group < groups; team.group++) run_group();
    delete[] stacks;
  }
};

template <class T> INLINE T add_unfused(T a, T b) { return a + b; }
#endif
