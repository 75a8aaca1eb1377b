// Threads, and their scratch memory. One parallel region serves a whole pass.
#pragma once

#include <atomic>
#include <memory>
#include <new>
#include <vector>

#include "api.h"
#include "pool.h"
#include "simd.h"

namespace ahsd {

// Rows of uninitialized values. Each takes an odd number of cache lines, so that a column of them
// spreads over all the sets of a cache.
template <class Value>
class Rows {
 public:
  Rows(int count, int size)
      : stride_((ceil_div(size * sizeof(Value), kCacheLine) | 1) * kCacheLine / sizeof(Value)),
        values_(static_cast<Value*>(operator new(count * stride_ * sizeof(Value), kAlignment))) {}
  Rows(const Rows&) = delete;
  ~Rows() { operator delete(values_, kAlignment); }

  Value* operator[](int row) const { return values_ + row * stride_; }
  int64_t stride() const { return stride_; }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};
  int64_t stride_;
  Value* values_;
};

// Tasks are numbered through all the steps of a region.
struct Progress {
  alignas(kCacheLine) std::atomic<int64_t> claimed{0};
  alignas(kCacheLine) std::atomic<int64_t> finished{0};
};

// Every worker runs the same code, and they share out each step's tasks. A step waits for its
// tasks and not for its workers, so a thread that starts late, or never, holds nobody up.
class Worker {
 public:
  Worker(Progress& progress, int index, int threads)
      : index(index), threads(threads), progress_(progress) {}

  const int index, threads;

  // Calls `run(task)` for each. A worker claims many neighbours at first, so that weights stream,
  // and few in the end, so that all finish together.
  template <class Run>
  void share(int count, Run run) {
    const int64_t first = end_;
    end_ += count;
    int64_t next = progress_.claimed.load(std::memory_order_relaxed);
    while (next < end_) {
      const int64_t length = threads == 1 ? end_ - next : 1 + (end_ - next - 1) / (2 * threads);
      if (progress_.claimed.compare_exchange_weak(next, next + length, std::memory_order_relaxed)) {
        for (int64_t task = next; task < next + length; ++task) run(int(task - first));
        progress_.finished.fetch_add(length, std::memory_order_release);
        next = progress_.claimed.load(std::memory_order_relaxed);
      }
    }
    spin_until([&] { return progress_.finished.load(std::memory_order_acquire) >= end_; });
  }

 private:
  Progress& progress_;
  int64_t end_ = 0;
};

// Runs `work` on up to `workers` of the threads. It must not throw, so its memory is allocated
// beforehand.
template <class Work>
void in_parallel(const Threads& threads, int workers, Work work) {
  Progress progress;
  std::atomic<int> arrivals{0};
  auto join_in = [&] {
    Worker worker(progress, arrivals++, workers);
    if (worker.index < workers) work(worker);
  };
  auto call = [](void* task) { (*static_cast<decltype(join_in)*>(task))(); };
  if (workers == 1) return join_in();
  // OpenMP gets its whole team, since it would end the threads that a smaller one leaves out.
  if (threads.launch) threads.launch(call, &join_in, threads.count, 0);
  else Pool::of_this_process().run(call, &join_in, workers);
}

template <class Work>
void in_parallel(const Threads& threads, Work work) {
  in_parallel(threads, threads.count, work);
}

}  // namespace ahsd
