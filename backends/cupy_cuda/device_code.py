"""The CUDA helper functions that precede each generated kernel.

`EACH(width) { ... }` runs for each of a thread's items in rows of that width. Item `e` is column
`at.n` of sample `at.b`, and a thread has the same items in every pass.
"""

from .geometry import Geometry

ARRIVALS_APART = 32
"""The distance between the teams' barrier counters, so that each has its own cache line."""

_COMMON = """
#define INLINED __attribute__((always_inline))
struct Item { long long b; int n; bool exists; };

// Runs up to AHEAD time steps. With no branch between them, they can overlap.
template <int AHEAD, class Step>
__device__ __forceinline__ void unrolled(long long left, Step step) {
  if (left >= AHEAD) {
    #pragma unroll
    for (int d = 0; d < AHEAD; ++d) step(d);
  } else {
    #pragma unroll
    for (int d = 0; d < AHEAD - 1; ++d) if (d < left) step(d);
  }
}
"""

PER_NEURON = f"""{_COMMON}
template <int WIDTH> constexpr int ITEMS = 1;
#define EACH(WIDTH) if (constexpr int e = 0; true)

"""

_IN_TEAMS = """
#define PART int(blockIdx.x % PARTS)
#define EACH(WIDTH) \\
  _Pragma("unroll") for (int e = 0; e < ITEMS<WIDTH>; ++e) \\
    if (const Item at = item<WIDTH>(e, first, batch); at.exists)
template <int WIDTH> constexpr int SHARE = (WIDTH + PARTS - 1) / PARTS;
template <int WIDTH> constexpr int ITEMS = (SAMPLES * SHARE<WIDTH> + THREADS - 1) / THREADS;
// Threads that have the same column each add up a slice of its rows.
template <int WIDTH> constexpr int SLICES =
    SHARE<WIDTH> > THREADS ? 1 : THREADS / SHARE<WIDTH> > 16 ? 16 : THREADS / SHARE<WIDTH>;

template <int WIDTH> __device__ __forceinline__ Item item(int e, long long first, long long batch) {
  const int i = threadIdx.x + e * THREADS, sample = i / SHARE<WIDTH>;
  const int n = PART * SHARE<WIDTH> + i % SHARE<WIDTH>;
  return {first + sample, n, sample < SAMPLES && first + sample < batch && n < WIDTH};
}

// Waits for the whole team, and makes its writes to global memory visible.
__device__ __forceinline__ void team_barrier(unsigned* arrivals, unsigned& expected) {
  __syncthreads();
  expected += PARTS;
  if (threadIdx.x == 0) {
    __threadfence();
    atomicAdd(arrivals, 1u);
    while (atomicAdd(arrivals, 0u) < expected) {}
    __threadfence();
  }
  __syncthreads();
}

template <int ROWS, int COLUMNS>
__device__ void keep_on_chip(float* chip, const float* matrix) {
  #pragma unroll 8
  for (int i = threadIdx.x; i < ROWS * SHARE<COLUMNS>; i += THREADS) {
    const int k = i / SHARE<COLUMNS>, n = PART * SHARE<COLUMNS> + i % SHARE<COLUMNS>;
    if (n < COLUMNS) chip[i] = matrix[(long long)k * COLUMNS + n];
  }
}

// A product's left operand lies at the start of shared memory (`chip`), as [ROWS, SAMPLES].
__device__ __forceinline__ void stage(float* chip, Item at, long long first, float value) {
  chip[at.n * SAMPLES + int(at.b - first)] = value;
}

template <int ROWS>
__device__ __forceinline__ void stage_rows(float* chip, const float* rows, long long count) {
  #pragma unroll 4
  for (int j = 0; j < (ROWS + THREADS - 1) / THREADS; ++j) {
    const int k = threadIdx.x + j * THREADS;
    #pragma unroll
    for (int b = 0; b < SAMPLES; ++b) {
      if (k < ROWS) chip[k * SAMPLES + b] = rows[(b < count ? b : 0) * ROWS + k];
    }
  }
}

// Leaves each slice's sums for this block's columns behind the staged operand.
template <int ROWS, int COLUMNS>
__device__ __forceinline__ void multiply(float* chip, const float* weights) {
  constexpr int OWN = SHARE<COLUMNS>;
  __syncthreads();
  for (int turn = 0; turn < (OWN + THREADS - 1) / THREADS; ++turn) {
    const int i = threadIdx.x + turn * THREADS;
    const int slice = i / OWN, column = i % OWN, n = PART * OWN + column;
    if (slice >= SLICES<COLUMNS> || n >= COLUMNS) continue;
    float total[SAMPLES] = {};
    constexpr long long STRIDE = ON_CHIP ? OWN : COLUMNS;
    const float* own = weights + slice * STRIDE + (ON_CHIP ? column : n);
    const float* left = chip + slice * SAMPLES;
    const auto add_row = [&](int k) INLINED {
      const float weight = own[k * STRIDE];
      #pragma unroll
      for (int b = 0; b < SAMPLES; ++b) total[b] = fmaf(left[k * SAMPLES + b], weight, total[b]);
    };
    constexpr int WHOLE = ROWS / SLICES<COLUMNS>;
    #pragma unroll 16
    for (int j = 0; j < WHOLE; ++j) add_row(j * SLICES<COLUMNS>);
    if (slice < ROWS % SLICES<COLUMNS>) add_row(WHOLE * SLICES<COLUMNS>);
    #pragma unroll
    for (int b = 0; b < SAMPLES; ++b) {
      chip[STAGED_FLOATS + (slice * SAMPLES + b) * OWN + column] = total[b];
    }
  }
  __syncthreads();  // The sums are complete.
}

template <int COLUMNS> __device__ __forceinline__ float product(const float* chip, int e) {
  float total = 0.0f;
  #pragma unroll
  for (int slice = 0; slice < SLICES<COLUMNS>; ++slice) {
    total += chip[STAGED_FLOATS + slice * SAMPLES * SHARE<COLUMNS> + threadIdx.x + e * THREADS];
  }
  return total;
}
"""

RING = """
// Pushes `value` after `done` others, and returns the sum of each tap times the value of its lag.
// With LEARNS, it adds `sent` times those values to `totals`. Only this thread uses its columns of
// `ring` and `totals`, which are [lags, batch, WIDTH].
template <int WIDTH, bool LEARNS> __device__ __forceinline__ float delay(
    float value, float sent, float* ring, const float* taps, float* totals,
    long long lags, long long done, long long batch, Item at) {
  const long long own = at.b * WIDTH + at.n, row = batch * WIDTH;
  const int filled = int(done < lags ? done + 1 : lags), newest = int(done % lags);
  ring[newest * row + own] = value;
  float total = 0.0f;
  #pragma unroll 8
  for (int k = 0; k < filled; ++k) {
    const float past = ring[(k <= newest ? newest - k : newest - k + lags) * row + own];
    total = fmaf(taps[k * WIDTH + at.n], past, total);
    if (LEARNS && sent != 0.0f) totals[k * row + own] += sent * past;
  }
  return total;
}
"""

RANK = """
// Counts the staged values that come before an item's: NaN, larger, or equal and to its left.
template <int WIDTH>
__device__ __forceinline__ float rank(const float* chip, Item at, long long first) {
  const float* row = chip + int(at.b - first);
  const float own = row[at.n * SAMPLES];
  int count = 0;
  #pragma unroll 8
  for (int k = 0; k < WIDTH; ++k) {
    const float other = row[k * SAMPLES];
    const bool ties = other == own || (other != other && own != own);
    count += ties ? k < at.n : other > own || other != other;
  }
  return float(count);
}
"""


def team_code(geometry: Geometry) -> str:
    return (
        f"constexpr int PARTS = {geometry.parts}, SAMPLES = {geometry.samples};\n"
        f"constexpr int THREADS = {geometry.threads}, STAGED_FLOATS = {geometry.staged_floats};\n"
        f"constexpr bool ON_CHIP = {str(geometry.on_chip).lower()};\n{_COMMON}{_IN_TEAMS}\n"
    )
