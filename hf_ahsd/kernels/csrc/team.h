// Threads, and their scratch memory. One parallel region serves a whole pass.
#pragma once

#include <atomic>
#include <memory>
#include <new>
#include <system_error>
#include <thread>
#include <vector>

#include "api.h"
#include "simd.h"

namespace ahsd {

// Rows of uninitialized values, each starting on a cache line.
template <class Value>
class Rows {
 public:
  Rows(int count, int size)
      : stride_(round_up(size * sizeof(Value), kCacheLine) / sizeof(Value)),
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
      : index(index), progress_(progress), threads_(threads) {}

  const int index;

  // Calls `run(task)` for each. A worker claims many neighbours at first, so that weights stream,
  // and few in the end, so that all finish together.
  template <class Run>
  void share(int count, Run run) {
    const int64_t first = end_;
    end_ += count;
    int64_t next = progress_.claimed.load(std::memory_order_relaxed);
    while (next < end_) {
      const int64_t length = threads_ == 1 ? end_ - next : 1 + (end_ - next - 1) / (2 * threads_);
      if (progress_.claimed.compare_exchange_weak(next, next + length, std::memory_order_relaxed)) {
        for (int64_t task = next; task < next + length; ++task) run(int(task - first));
        progress_.finished.fetch_add(length, std::memory_order_release);
        next = progress_.claimed.load(std::memory_order_relaxed);
      }
    }
    for (int spins = 0; progress_.finished.load(std::memory_order_acquire) < end_;) {
      if (spins == kSpinsBeforeYield) std::this_thread::yield();
      else ++spins, pause();
    }
  }

 private:
  // After this many, the thread that we wait for may well be waiting for our core.
  static constexpr int kSpinsBeforeYield = 2000;

  static void pause() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  Progress& progress_;
  int threads_;
  int64_t end_ = 0;
};

// `work` must not throw, so its memory is allocated beforehand.
template <class Work>
void in_parallel(const Threads& threads, Work work) {
  Progress progress;
  std::atomic<int> arrivals{0};
  auto join_in = [&] {
    Worker worker(progress, arrivals++, threads.count);
    work(worker);
  };
  if (threads.launch && threads.count > 1) {
    auto call = [](void* task) { (*static_cast<decltype(join_in)*>(task))(); };
    return threads.launch(call, &join_in, threads.count, 0);
  }
  std::vector<std::thread> helpers;
  helpers.reserve(threads.count - 1);
  try {
    for (int helper = 1; helper < threads.count; ++helper) helpers.emplace_back(join_in);
  } catch (const std::system_error&) {  // the threads that did start do all the work
  }
  join_in();
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace ahsd
