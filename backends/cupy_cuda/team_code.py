"""The device functions that every kernel with a matrix product starts with."""

from .geometry import Geometry

_FUNCTIONS = """
template <int WIDTH> constexpr int SHARE = (WIDTH + PARTS - 1) / PARTS;

// Waits for the whole team, and makes its writes to global memory visible.
__device__ __forceinline__ void meet(unsigned* arrivals, unsigned& expected) {
  __syncthreads();
  if (PARTS > 1) {
    expected += PARTS;
    if (threadIdx.x == 0) {
      __threadfence();
      atomicAdd(arrivals, 1u);
      while (atomicAdd(arrivals, 0u) < expected) {}
      __threadfence();
    }
    __syncthreads();
  }
}

template <int ROWS, int COLUMNS>
__device__ void keep_on_chip(float* chip, const float* matrix, int part) {
  for (int i = threadIdx.x; i < ROWS * SHARE<COLUMNS>; i += THREADS) {
    const int k = i / SHARE<COLUMNS>, n = part * SHARE<COLUMNS> + i % SHARE<COLUMNS>;
    if (n < COLUMNS) chip[i] = matrix[(long long)k * COLUMNS + n];
  }
}

// This block's columns of out[samples, COLUMNS] = left[samples, ROWS] * weights.
// Each element is written by the thread that has it in a pointwise pass, so no barrier follows.
template <int ROWS, int COLUMNS>
__device__ __forceinline__ void multiply(
    float* out, const float* left, const float* weights, float* scratch, int part, int samples) {
  constexpr int OWN = SHARE<COLUMNS>;
  constexpr int SLICES = OWN > THREADS ? 1 : THREADS / OWN > 16 ? 16 : THREADS / OWN;
  float* staged = scratch;
  float* partial = scratch + STAGED_FLOATS;
  for (int i = threadIdx.x; i < ROWS * SAMPLES; i += THREADS) {
    const int b = i % SAMPLES;
    staged[i] = b < samples ? left[b * ROWS + i / SAMPLES] : 0.0f;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < SLICES * OWN; i += THREADS) {
    const int slice = i / OWN, column = i % OWN, n = part * OWN + column;
    if (n >= COLUMNS) continue;
    float total[SAMPLES] = {};
    #pragma unroll 4
    for (int k = slice; k < ROWS; k += SLICES) {
      const float weight = weights[ON_CHIP ? k * OWN + column : (long long)k * COLUMNS + n];
      #pragma unroll
      for (int b = 0; b < SAMPLES; ++b) total[b] = fmaf(staged[k * SAMPLES + b], weight, total[b]);
    }
    #pragma unroll
    for (int b = 0; b < SAMPLES; ++b) partial[(slice * SAMPLES + b) * OWN + column] = total[b];
  }
  __syncthreads();
  for (int i = threadIdx.x; i < samples * OWN; i += THREADS) {
    const int n = part * OWN + i % OWN;
    if (n >= COLUMNS) continue;
    float total = 0.0f;
    for (int slice = 0; slice < SLICES; ++slice) total += partial[slice * SAMPLES * OWN + i];
    out[i / OWN * COLUMNS + n] = total;
  }
}
"""


def team_code(geometry: Geometry) -> str:
    return (
        f"constexpr int PARTS = {geometry.parts}, SAMPLES = {geometry.samples};\n"
        f"constexpr int THREADS = {geometry.threads}, STAGED_FLOATS = {geometry.staged_floats};\n"
        f"constexpr bool ON_CHIP = {str(geometry.on_chip).lower()};\n{_FUNCTIONS}\n"
    )
