// Runs a CUDA kernel on the CPU, one fiber for each thread.
//
// The schedule is the worst case: a thread runs alone until it must wait, and a block until it needs
// another, so that a missing barrier lets one read what has not been written. Shared memory starts
// as NaN, and has a guard behind it.
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __align__(bytes)

enum { OK, DIVERGENT_BARRIER, DEADLOCK, SHARED_OVERRUN, NOT_COOPERATIVE };
enum State { READY, AT_BARRIER, POLLING, DONE };
struct Fiber { ucontext_t context; State state; };

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;
constexpr long CHIP_FLOATS = 1 << 16, GUARD_FLOATS = 256, STACK_BYTES = 1 << 15;
extern "C" { float chip[CHIP_FLOATS + GUARD_FLOATS]; }
static ucontext_t scheduler;
static Fiber* running;
static bool progressed;
static const int64_t* arguments;
static void call_kernel();

static void pause_as(State state) {
  running->state = state;
  swapcontext(&running->context, &scheduler);
}
static void __syncthreads() { pause_as(AT_BARRIER); }
static void __threadfence() {}
static float __int_as_float(int bits) { float value; memcpy(&value, &bits, 4); return value; }
static unsigned atomicAdd(unsigned* address, unsigned amount) {
  if (amount) progressed = true; else pause_as(POLLING);
  return (*address += amount) - amount;
}
static void run_thread() { call_kernel(); pause_as(DONE); }

// Runs a block until it ends or must wait for another. Returns a fault, or minus the threads left.
static int run_block(Fiber* fibers, bool reverse) {
  for (;;) {
    int count[4] = {};
    for (unsigned k = 0; k < blockDim.x; ++k) {
      threadIdx.x = reverse ? blockDim.x - 1 - k : k;
      running = fibers + threadIdx.x;
      if (running->state == READY || running->state == POLLING) {
        swapcontext(&scheduler, &running->context);
      }
      ++count[running->state];
    }
    if (count[POLLING]) return -count[POLLING];
    progressed = true;
    if (!count[AT_BARRIER]) return OK;
    if (count[DONE]) return DIVERGENT_BARRIER;
    for (unsigned k = 0; k < blockDim.x; ++k) fibers[k].state = READY;
  }
}

extern "C" int launch(
    int blocks, int threads, int shared_bytes, int cooperative, int reverse, const int64_t* words) {
  gridDim.x = blocks, blockDim.x = threads, arguments = words;
  const long resident = cooperative ? blocks : 1, bytes = shared_bytes + 4 * GUARD_FLOATS;
  Fiber* fibers = (Fiber*)malloc(resident * threads * sizeof(Fiber));
  char* stacks = (char*)malloc(resident * threads * STACK_BYTES);
  char* chips = (char*)malloc(resident * bytes);
  int fault = OK;
  for (int first = 0; first < blocks && !fault; first += resident) {
    memset(chips, 0xFF, resident * bytes);
    for (long k = 0; k < resident * threads; ++k) {
      getcontext(&fibers[k].context);
      fibers[k].context.uc_stack.ss_sp = stacks + k * STACK_BYTES;
      fibers[k].context.uc_stack.ss_size = STACK_BYTES;
      makecontext(&fibers[k].context, run_thread, 0);
      fibers[k].state = READY;
    }
    for (bool waiting = true; waiting && !fault;) {
      waiting = progressed = false;
      for (int k = 0; k < resident && !fault; ++k) {
        if (fibers[k * threads].state == DONE) continue;
        blockIdx.x = reverse ? blocks - 1 - first - k : first + k;
        memcpy(chip, chips + k * bytes, bytes);
        const int outcome = run_block(fibers + k * threads, reverse);
        memcpy(chips + k * bytes, chip, bytes);
        waiting |= outcome < 0;
        fault = outcome > 0 ? outcome : OK;
        for (long i = shared_bytes; i < bytes; ++i) {
          if (chips[k * bytes + i] != (char)0xFF) fault = SHARED_OVERRUN;
        }
      }
      if (waiting && !cooperative) fault = NOT_COOPERATIVE;
      if (waiting && !progressed && !fault) fault = DEADLOCK;
    }
  }
  free(fibers), free(stacks), free(chips);
  return fault;
}

// An argument, which becomes whatever the kernel's parameter is.
struct Word {
  int64_t value;
  template <class T> operator T*() const { return (T*)value; }
  operator long long() const { return value; }
};
