// The core, with a record of each step that it shares out. serial_share.py builds and reads it.

#include <chrono>
#include <vector>

#include "team.h"

namespace {

struct Step {
  double tasks, start;
};

std::vector<Step> steps;
int workers = 0;

double seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

int recorded(int tasks) {
  if (tasks) steps.push_back({double(tasks), seconds()});
  return tasks;
}

}  // namespace

#define share(tasks, ...) share(recorded(tasks), __VA_ARGS__)
#include "core.cpp"

// In place of OpenMP: the steps are cut for all the threads, and the first does every task. The
// others come afterwards, only to show how many of them take part.
AHSD_API void probe_launch(void (*work)(void*), void* argument, unsigned threads, unsigned) {
  steps.clear();
  work(argument);
  steps.push_back({0, seconds()});
  const size_t count = steps.size();
  for (workers = 1; workers < int(threads); ++workers) {
    work(argument);
    if (steps.size() == count) break;
    steps.resize(count);
  }
}

AHSD_API int probe_workers() { return workers; }
AHSD_API int probe_count() { return int(steps.size()); }
AHSD_API const Step* probe_steps() { return steps.data(); }
