"""The device functions that kernels start with.

`EACH(width) { ... }` runs for each of a thread's items in rows of that width. Item `e` is column
`at.n` of sample `at.b`, and a thread has the same items in every pass.
"""

from .geometry import Geometry

ARRIVALS_APART = 32
"""Each team counts on a cache line of its own."""

_ITEM = """
struct Item { long long b; int n; bool exists; };
#define EACH(WIDTH) \\
  _Pragma("unroll") for (int e = 0; e < ITEMS<WIDTH>; ++e) \\
    if (const Item at = item<WIDTH>(e, first, batch); at.exists)
"""

PER_NEURON = f"""{_ITEM}
template <int WIDTH> constexpr int ITEMS = 1;

template <int WIDTH> __device__ __forceinline__ Item item(int, long long, long long batch) {{
  const long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  return {{i / WIDTH, int(i % WIDTH), i < batch * WIDTH}};
}}

"""

_IN_TEAMS = """
#define PART int(blockIdx.x % PARTS)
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
__device__ __forceinline__ void meet(unsigned* arrivals, unsigned& expected) {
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

// The left operand of a product starts the chip, as [ROWS, SAMPLES].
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
  for (int i = threadIdx.x; i < SLICES<COLUMNS> * OWN; i += THREADS) {
    const int slice = i / OWN, column = i % OWN, n = PART * OWN + column;
    if (n >= COLUMNS) continue;
    float total[SAMPLES] = {};
    #pragma unroll 8
    for (int j = 0; j < (ROWS + SLICES<COLUMNS> - 1) / SLICES<COLUMNS>; ++j) {
      const int k = slice + j * SLICES<COLUMNS>;
      if (ROWS % SLICES<COLUMNS> && k >= ROWS) continue;
      const float weight = weights[ON_CHIP ? k * OWN + column : (long long)k * COLUMNS + n];
      #pragma unroll
      for (int b = 0; b < SAMPLES; ++b) total[b] = fmaf(chip[k * SAMPLES + b], weight, total[b]);
    }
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


def team_code(geometry: Geometry) -> str:
    return (
        f"constexpr int PARTS = {geometry.parts}, SAMPLES = {geometry.samples};\n"
        f"constexpr int THREADS = {geometry.threads}, STAGED_FLOATS = {geometry.staged_floats};\n"
        f"constexpr bool ON_CHIP = {str(geometry.on_chip).lower()};\n{_ITEM}{_IN_TEAMS}\n"
    )
