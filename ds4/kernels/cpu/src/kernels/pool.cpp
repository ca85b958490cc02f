#include "pool.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>

namespace ds4 {
namespace {

using namespace std::chrono_literals;

// Waking a thread takes longer than most loops, so workers stay up across the gaps in a step.
constexpr auto kWorkerPatience = 300us;
// A caller that waits longer than this frees its core, since a worker has probably lost its own.
constexpr auto kCallerPatience = 100us;

template <class Ready>
bool spin_until(Ready ready, std::chrono::microseconds patience, bool give_way) {
  auto deadline = std::chrono::steady_clock::now() + patience;
  do {
    for (int i = 0; i < 64; i++) {
      if (ready()) return true;
      __builtin_ia32_pause();
    }
    if (give_way) std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

Pool::Pool(int threads) : threads_(threads) {
  for (int i = 1; i < threads; i++) {
    workers_.emplace_back([this] { serve(); });
    pthread_setname_np(workers_.back().native_handle(), "ds4-kernels");
  }
}

Pool::~Pool() {
  {
    std::lock_guard lock(sleep_);
    closing_ = true;
  }
  work_arrived_.notify_all();
  for (auto& worker : workers_) worker.join();
}

void Pool::share(int count, const void* body, Call call) {
  std::unique_lock turn(one_loop_, std::defer_lock);
  if (count <= 1 || workers_.empty() || !turn.try_lock()) {
    for (int i = 0; i < count; i++) call(body, i);
    return;
  }
  count_ = count;
  body_ = body;
  call_ = call;
  unfinished_ = count;
  unclaimed_ = count;
  if (sleeping_workers_ > 0) {
    // Taking the lock waits out a worker that is between its last check and its sleep.
    {
      std::lock_guard lock(sleep_);
    }
    work_arrived_.notify_all();
  }
  drain();
  auto finished = [this] { return unfinished_ == 0; };
  if (spin_until(finished, kCallerPatience, false)) return;
  std::unique_lock lock(sleep_);
  caller_sleeps_ = true;
  work_finished_.wait(lock, finished);
  caller_sleeps_ = false;
}

void Pool::drain() {
  for (int left = unclaimed_; left > 0;) {
    // Long runs first, for the prefetcher; short ones last, so that all threads end together.
    int taken = std::max(1, left / (2 * threads_));
    if (!unclaimed_.compare_exchange_weak(left, left - taken)) continue;
    // The loop cannot end while this claim is open, so its fields are safe to read only now.
    for (int i = count_ - left, end = i + taken; i < end; i++) call_(body_, i);
    if (unfinished_.fetch_sub(taken) == taken && caller_sleeps_) {
      {
        std::lock_guard lock(sleep_);
      }
      work_finished_.notify_one();
    }
    left = unclaimed_;
  }
}

void Pool::serve() {
  auto needed = [this] { return unclaimed_ > 0 || closing_; };
  while (!closing_) {
    drain();
    if (spin_until(needed, kWorkerPatience, true)) continue;
    std::unique_lock lock(sleep_);
    sleeping_workers_++;
    if (!needed()) work_arrived_.wait(lock);
    sleeping_workers_--;
  }
}

}  // namespace ds4
