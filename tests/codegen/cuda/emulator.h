// Enough of CUDA C to run generated kernels on a CPU. A block's threads are fibers, which switch where they wait.
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __uint_as_float(x) __builtin_bit_cast(float, (uint32_t)(x))
#define __launch_bounds__(...)
// Blocks run one after another. The attribute goes first, where C++ wants it.
#define SHARED(alignment) alignas(alignment) __attribute__((section("shared_memory"))) static
#define UNTRACED __attribute__((no_sanitize("kernel-address")))

using uint = unsigned int;
using uchar = unsigned char;
using ushort = unsigned short;
using half = _Float16;
#define __float2half_rn(x) ((half)(x))
#define __ushort_as_half(x) __builtin_bit_cast(half, (ushort)(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (int64_t)(x))
#define __fmul_rn(a, b) ((a) * (b))
#define __dmul_rn(a, b) ((a) * (b))
#define __habs(x) ((half)fabsf(x))
#define rsqrtf(x) (1 / sqrtf(x))
#define rsqrt(x) (1 / sqrt(x))
#define CUDART_INF_F INFINITY
#define CUDART_NAN_F NAN
#define CUDART_INF ((double)INFINITY)
#define CUDART_NAN ((double)NAN)

template <class T> T max(T a, T b) { return a > b || b != b ? a : b; }
template <class T> T min(T a, T b) { return a < b || b != b ? a : b; }

template <int size> struct alignas(size) Vector { char bytes[size]; };
using uint1 = Vector<4>; using half2 = Vector<4>; using ushort2 = Vector<4>; using short2 = Vector<4>;
using uint2 = Vector<8>; using half4 = Vector<8>; using ushort4 = Vector<8>; using short4 = Vector<8>;
using int2 = Vector<8>; using float2 = Vector<8>;
using uint4 = Vector<16>; using int4 = Vector<16>; using float4 = Vector<16>; using double2 = Vector<16>;
using longlong2 = Vector<16>; using ulonglong2 = Vector<16>;

namespace emulator {

// As the driver numbers them.
enum Status { kSuccess = 0, kMisalignedAddress = 716, kLaunchFailed = 719 };
constexpr int kWarp = 32, kMaxThreads = 1024, kStackBytes = 64 << 10;

struct Index { uint x, y; };
struct Barrier { int waiting, generation; };

static Index block_index, thread_index;
static int thread, threads;
static bool progressed;
static Status status;
static ucontext_t scheduler, fibers[kMaxThreads];
static Barrier block_barrier, warp_barriers[kMaxThreads / kWarp];
static uint64_t exchanged[kMaxThreads];
static bool finished[kMaxThreads];
static std::function<void()> kernel;
static char stacks[kMaxThreads * kStackBytes];
static int order[kMaxThreads];

// For the latest launch. All but `barriers` need `access_trace.h`, which the next three variables serve.
static struct { long barriers, sectors, loaded_bytes, bank_conflicts, races; } counters;
static long epoch;
static bool in_kernel;
static void (*after_block)();

static void wait(Barrier& barrier, int members) {
  int generation = barrier.generation;
  progressed = true;
  if (++barrier.waiting == members) {
    barrier = {0, generation + 1};
    if (&barrier == &block_barrier) ++epoch, ++counters.barriers;
  }
  in_kernel = false;
  // Even the last to arrive yields, or it would always be the first to go on.
  do swapcontext(&fibers[thread], &scheduler);
  while (barrier.generation == generation);
  in_kernel = true;
}

template <class T> T shuffle(uint mask, T value, int lane) {
  if (mask != ~0u) status = kLaunchFailed;
  memcpy(&exchanged[thread], &value, sizeof value);
  wait(warp_barriers[thread / kWarp], kWarp);
  if (lane < kWarp) memcpy(&value, &exchanged[thread / kWarp * kWarp + lane], sizeof value);
  wait(warp_barriers[thread / kWarp], kWarp);
  return value;
}

// `mma.m16n8k16` for 16-bit and `mma.m16n8k32` for 8-bit operands. The rows and columns of each fragment's elements are
// those of the PTX manual's sections "Matrix Fragments for" these shapes.
template <class A, class B, class Sum> void mma(Sum* c, const A* a, const B* b) {
  constexpr int bytes = sizeof(A) == 1, depth = bytes ? 32 : 16;
  static A left[kMaxThreads / kWarp][16][depth];
  static B right[kMaxThreads / kWarp][depth][8];
  int warp = thread / kWarp, group = thread % kWarp >> 2, member = thread % 4;
  for (int i = 0; i < depth / 2; ++i) {
    bool is_upper = bytes ? i < 4 || (8 <= i && i < 12) : i < 2 || (4 <= i && i < 6);
    int column = bytes ? member * 4 + (i & 3) + (i < 8 ? 0 : 16) : member * 2 + (i & 1) + (i < 4 ? 0 : 8);
    left[warp][is_upper ? group : group + 8][column] = a[i];
  }
  for (int i = 0; i < depth / 4; ++i)
    right[warp][bytes ? member * 4 + (i & 3) + (i < 4 ? 0 : 16) : member * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = b[i];
  wait(warp_barriers[warp], kWarp);
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < depth; ++k)
      c[i] += (Sum)left[warp][i < 2 ? group : group + 8][k] * (Sum)right[warp][k][member * 2 + (i & 1)];
  wait(warp_barriers[warp], kWarp);
}

struct Bfloat16 {
  ushort bits;
  explicit operator float() const { return __uint_as_float(bits << 16); }
};

// Backwards, forwards and shuffled in turn, so that no kernel gets by on an order that it may not count on.
template <class Work> void for_threads(uint width, Work work) {
  static uint seed = 1;
  static int turn;
  std::iota(order, order + threads, 0);
  if (turn % 3 == 0) std::reverse(order, order + threads);
  if (turn++ % 3 == 2)
    for (int n = 1; n < threads; ++n) std::swap(order[n], order[rand_r(&seed) % (n + 1)]);
  for (int n = 0; n < threads; ++n) thread = order[n], thread_index = {thread % width, thread / width}, work();
}

static void run_fibers(uint width) {
  for_threads(width, [] {
    getcontext(&fibers[thread]);
    fibers[thread].uc_stack = {&stacks[thread * kStackBytes], 0, kStackBytes};
    fibers[thread].uc_link = &scheduler;
    finished[thread] = false;
    makecontext(&fibers[thread], [] { kernel(), finished[thread] = progressed = true; }, 0);
  });
  do {
    progressed = false;
    for_threads(width, [] { finished[thread] || swapcontext(&scheduler, &fibers[thread]); });
  } while (progressed);
  // A thread that still waits is at a barrier which others skipped.
  for_threads(width, [] { status = finished[thread] ? status : kLaunchFailed; });
}

template <class... Parameters>
int launch(void (*function)(Parameters...), bool waits, uint blocks, uint width, uint height, void** arguments) {
  kernel = [=] {
    [=]<size_t... n>(std::index_sequence<n...>) {
      [](auto run, Parameters... values) {
        in_kernel = true, run(values...), in_kernel = false;
      }(function, *static_cast<Parameters*>(arguments[n])...);
    }(std::index_sequence_for<Parameters...>{});
  };
  status = kSuccess, threads = width * height, counters = {};
  for (block_index.x = 0; block_index.x < blocks && !status; ++block_index.x) {
    ++epoch;
    waits || after_block ? run_fibers(width) : for_threads(width, kernel);
    if (after_block) after_block();
  }
  return status;
}

}  // namespace emulator

extern "C" void* latest_counters() { return &emulator::counters; }

// Called by -fsanitize=alignment. A GPU faults on a vector that is not aligned to its size.
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) { emulator::status = emulator::kMisalignedAddress; }

template <int kind> void tvm_bn_mma(void* c, const void* a, const void* b) {
  using emulator::Bfloat16, emulator::mma;
  if (kind == 0) mma((float*)c, (const half*)a, (const half*)b);
  if (kind == 1) mma((float*)c, (const Bfloat16*)a, (const Bfloat16*)b);
  if (kind == 2) mma((int*)c, (const int8_t*)a, (const int8_t*)b);
  if (kind == 3) mma((int*)c, (const uint8_t*)a, (const int8_t*)b);
}

#define blockIdx emulator::block_index
#define threadIdx emulator::thread_index
#define __syncthreads() emulator::wait(emulator::block_barrier, emulator::threads)
#define __shfl_sync(mask, value, lane, width) emulator::shuffle(mask, value, (lane) % (width))
#define __shfl_down_sync(mask, value, delta, width) emulator::shuffle(mask, value, emulator::thread % (width) + (delta))
