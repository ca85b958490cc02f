// Runs a grid, one threadgroup at a time, with a fiber for each GPU thread.
#include "runtime.h"

// Saves the registers that a callee must keep, and resumes the fiber whose stack is `to`.
// The C library's swapcontext would make a system call each time.
extern "C" void emu_switch(void** from, void* to);
asm(R"(
  .text
emu_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace emu {
namespace {

constexpr uint kMostThreads = 1024, kSavedRegisters = 6;
constexpr size_t kStackBytes = 65536 + 192;  // not a power of two, to spread stacks over the cache

enum class State { kReady, kAtExchange, kAtSimdBarrier, kAtGroupBarrier, kDone };

struct Fiber {
  Place place;
  void* stack;
  State state;
  int site, memories;
};

// Barriers passed so far, by the kind of memory that they order.
struct Barriers {
  uint device, threadgroup;

  void pass(int memories) {
    device += (memories & kDevice) != 0;
    threadgroup += (memories & kThreadgroup) != 0;
  }
  uint on(int memory) const { return memory == kDevice ? device : threadgroup; }
};

using Entry = void (*)(const size_t*, const Place*);

Entry entry;
Fiber fibers[kMostThreads], *current;
char* stacks;
void* scheduler;
uint group;
Barriers group_barriers, simd_barriers[kMostThreads / kLanes];
Offers gathering, gathered;
char error[512];

uint thread_index() { return uint(current - fibers); }

void wait_at(State state, int site) {
  current->state = state;
  current->site = site;
  emu_switch(&current->stack, scheduler);
}

void run_fiber() {
  entry(buffer_addresses(), &current->place);
  wait_at(State::kDone, 0);
}

bool agree(const Fiber& a, const Fiber& b) {
  if (a.state == b.state && a.site == b.site) return true;
  snprintf(error, sizeof error, "divergent barrier or SIMD call: lines %d and %d", a.site / 1024,
           b.site / 1024);
  return false;
}

void release(Fiber* first, Fiber* end) {
  for (Fiber* fiber = first; fiber < end; fiber++) {
    if (fiber->state != State::kDone) fiber->state = State::kReady;
  }
}

// Returns a lane that waits at a threadgroup barrier, or null when all are done or one failed.
const Fiber* run_simd_group(Fiber* first, Fiber* end) {
  for (;;) {
    const Fiber* waiting = nullptr;
    gathering.present = 0;
    for (current = first; current < end; current++) {
      if (current->state == State::kReady) emu_switch(&scheduler, current->stack);
      if (error[0]) return nullptr;
      if (current->state == State::kDone) continue;
      if (waiting && !agree(*waiting, *current)) return nullptr;
      waiting = current;
    }
    if (!waiting || waiting->state == State::kAtGroupBarrier) return waiting;
    if (waiting->state == State::kAtSimdBarrier) {
      simd_barriers[(first - fibers) / kLanes].pass(waiting->memories);
    }
    gathered = gathering;
    release(first, end);
  }
}

void run_threadgroup(uint threads) {
  Fiber* const end = fibers + threads;
  for (;;) {
    const Fiber* waiting = nullptr;
    for (Fiber* first = fibers; first < end; first += kLanes) {
      const Fiber* lane = run_simd_group(first, first + kLanes < end ? first + kLanes : end);
      if (error[0] || (lane && waiting && !agree(*waiting, *lane))) return;
      if (lane) waiting = lane;
    }
    if (!waiting) return;
    group_barriers.pass(waiting->memories);
    release(fibers, end);
  }
}

// Groups at the edge of the grid are partial, as with Metal's dispatchThreads.
uint prepare_threadgroup(Triple position, Triple grid, Triple whole) {
  const Triple size = __builtin_elementwise_min(whole, grid - position * whole);
  const uint threads = size.x * size.y * size.z;
  for (uint i = 0; i < threads; i++) {
    const Triple local = {i % size.x, i / size.x % size.y, i / (size.x * size.y)};
    void** top = reinterpret_cast<void**>(stacks + (i + 1) * kStackBytes);
    top[-2] = reinterpret_cast<void*>(run_fiber);  // where emu_switch returns to
    const Place place = {position * whole + local, local, position, size, i % kLanes, i / kLanes};
    fibers[i] = {place, top - 2 - kSavedRegisters, State::kReady, 0, 0};
  }
  group++;
  forget_threadgroup_memory();
  return threads;
}

}  // namespace

Moment now(int memory) {
  const uint thread = thread_index(), simd = thread / kLanes;
  return {group, group_barriers.on(memory), simd_barriers[simd].on(memory), short(thread),
          short(simd)};
}

extern "C" {

uint emu_lane() { return thread_index() % kLanes; }

const Offers* emu_exchange(const void* value, int size, int site) {
  __builtin_memcpy(gathering.values[emu_lane()], value, size);
  gathering.present |= 1u << emu_lane();
  wait_at(State::kAtExchange, site);
  return &gathered;
}

void emu_barrier(bool whole_group, int memories, int site) {
  current->memories = memories;
  wait_at(whole_group ? State::kAtGroupBarrier : State::kAtSimdBarrier, site);
}

// Never returns: the launch ends.
void emu_fail(int line, const char* format, ...) {
  const int used = snprintf(error, sizeof error, "line %d, threadgroup %u, thread %u: ", line,
                            group - 1, thread_index());
  __builtin_va_list arguments;
  __builtin_va_start(arguments, format);
  vsnprintf(error + used, sizeof error - used, format, arguments);
  __builtin_va_end(arguments);
  wait_at(State::kDone, 0);
}

// Returns what went wrong, or null.
const char* emu_launch(Entry kernel, const uint* grid_size, const uint* group_size) {
  if (!stacks) stacks = reserve(kMostThreads * kStackBytes);
  entry = kernel;
  group = 0;
  error[0] = 0;
  const Triple grid = {grid_size[0], grid_size[1], grid_size[2]};
  const Triple whole = {group_size[0], group_size[1], group_size[2]};
  for (uint z = 0; z * whole.z < grid.z; z++) {
    for (uint y = 0; y * whole.y < grid.y; y++) {
      for (uint x = 0; x * whole.x < grid.x; x++) {
        run_threadgroup(prepare_threadgroup(Triple{x, y, z}, grid, whole));
        if (error[0]) return error;
      }
    }
  }
  return nullptr;
}

}  // extern "C"
}  // namespace emu
