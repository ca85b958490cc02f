#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace ds4 {

// Shares a loop between the calling thread and workers. Threads claim indices as they come free,
// so on a busy machine the caller does the work of a worker that gets no core.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return threads_; }

  // Calls body(i) for every i below count, and returns when all calls have.
  template <class Body>
  void run(int count, const Body& body) {
    share(count, &body, [](const void* erased, int i) { (*static_cast<const Body*>(erased))(i); });
  }

  // The same for calls so short that a few are not worth sharing.
  template <class Body>
  void run_light(int count, const Body& body) {
    if (count >= 4) return run(count, body);
    for (int i = 0; i < count; i++) body(i);
  }

 private:
  using Call = void (*)(const void*, int);

  void share(int count, const void* body, Call call);
  void drain();
  void serve();

  const int threads_;
  std::vector<std::thread> workers_;
  std::mutex one_loop_, sleep_;
  std::condition_variable work_arrived_, work_finished_;
  std::atomic<int> sleeping_workers_{0};
  std::atomic<bool> caller_sleeps_{false}, closing_{false};

  alignas(64) std::atomic<int> unclaimed_{0};
  std::atomic<int> unfinished_{0};
  int count_ = 0;
  const void* body_ = nullptr;
  Call call_ = nullptr;
};

}  // namespace ds4
