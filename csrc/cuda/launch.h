// Launching on a device. Only launch.cu needs the CUDA compiler, which so never has to read pybind11.
#pragma once

#include "core/items.h"
#include "core/selection.h"

namespace flashgcg {

struct Queue {
  int device;
  uintptr_t stream;
};

// Neither waits for the device. Both throw std::runtime_error if the launch is refused.
template <class Job>
void launch_items(Queue queue, const Job& job, int64_t count);
void launch_selection(Queue queue, const LowestK& job);

}  // namespace flashgcg
