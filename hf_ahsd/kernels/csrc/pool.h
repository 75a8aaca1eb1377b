// Threads that last, for a process in which the core cannot use those of torch.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

#if !defined(_WIN32)
#include <pthread.h>
#endif

namespace ahsd {

template <class IsDone>
void spin_until(IsDone is_done) {
  // After this many, the thread that we wait for may well be waiting for our core.
  constexpr int kSpinsBeforeYield = 2000;
  for (int spins = 0; !is_done();) {
    if (spins == kSpinsBeforeYield) {
      std::this_thread::yield();
      continue;
    }
    ++spins;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
}

// A call offers seats, and waits only for the helpers that took one before it was done itself.
class Pool {
 public:
  // It is never destroyed, since joining threads while a library unloads can deadlock.
  static Pool& of_this_process() {
    static Pool* pool = [] {
#if !defined(_WIN32)
      pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });  // a child has none of the threads
#endif
      return new Pool;
    }();
    return *pool;
  }

  void run(void (*work)(void*), void* argument, int threads) {
    const std::unique_lock turn(turn_, std::try_to_lock);
    if (!turn) return work(argument);  // another caller keeps the cores busy
    hire(threads - 1);
    work_ = work, argument_ = argument, finished_ = 0;
    {
      const std::lock_guard held(sleep_);
      seats_ = threads - 1;
    }
    has_seats_.notify_all();
    work(argument);
    const int taken = threads - 1 - seats_.exchange(0);
    spin_until([&] { return finished_ == taken; });
  }

 private:
  // The next call mostly comes sooner than a sleeping thread could wake.
  static constexpr std::chrono::microseconds kAwakeFor{1000};

  void hire(int helpers) {
    try {
      for (; helpers_ < helpers; ++helpers_) std::thread(&Pool::help, this).detach();
    } catch (const std::system_error&) {  // the threads that did start do all the work
    }
  }

  void help() {
    while (true) {
      wait_for_seats();
      if (int seats = seats_; seats > 0 && seats_.compare_exchange_strong(seats, seats - 1)) {
        work_(argument_);
        ++finished_;
      }
    }
  }

  void wait_for_seats() {
    const auto bedtime = std::chrono::steady_clock::now() + kAwakeFor;
    spin_until([&] { return seats_ > 0 || std::chrono::steady_clock::now() > bedtime; });
    if (seats_ > 0) return;
    std::unique_lock held(sleep_);
    has_seats_.wait(held, [&] { return seats_ > 0; });
  }

  std::mutex turn_, sleep_;
  std::condition_variable has_seats_;
  std::atomic<int> seats_{0}, finished_{0};
  int helpers_ = 0;
  void (*work_)(void*) = nullptr;
  void* argument_ = nullptr;
};

}  // namespace ahsd
