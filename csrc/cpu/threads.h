// Parallel loops and scratch memory, compiled for the baseline processor.
#pragma once

#include <cstdint>

namespace flashgcg {

// Each thread starts on its own contiguous share of the tasks, which keeps what it packed useful,
// and then takes over what slower threads have left.
void run_tasks(int threads, int64_t count, void (*task)(const void*, int, int64_t), const void* context);

// Calls body(thread, task) once for each task. `body` must not throw.
template <class Body>
static void parallel_for(int threads, int64_t count, const Body& body) {
  run_tasks(
      threads, count,
      [](const void* context, int thread, int64_t task) {
        (*static_cast<const Body*>(context))(thread, task);
      },
      &body);
}

enum ScratchSlot { kOperandScratch, kThreadScratch, kResultScratch, kScratchSlots };

// Cache-line aligned memory that belongs to the calling thread, valid until it next asks for that slot.
void* scratch(ScratchSlot slot, int64_t bytes);

}  // namespace flashgcg
