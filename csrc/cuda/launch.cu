#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/launch.h"

namespace flashgcg {
namespace {

constexpr int kItemThreads = 128;
constexpr int kSelectionThreads = 512;

struct DeviceBlock {
  template <class Body>
  __device__ void each(int64_t count, const Body& body) const {
    __syncthreads();
    for (int64_t i = threadIdx.x; i < count; i += blockDim.x) body(i);
    __syncthreads();
  }

  __device__ uint32_t increment(uint32_t& counter) const { return atomicAdd(&counter, 1u); }
};

template <class Job>
__global__ void __launch_bounds__(kItemThreads) run_items(Job job, int64_t count) {
  const int64_t item = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (item < count) job(item);
}

__global__ void __launch_bounds__(kSelectionThreads) select_rows(LowestK job) {
  __shared__ SelectionState state;
  job(DeviceBlock{}, state, blockIdx.x);
}

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

// The caller has made the device current for torch. This module has a runtime of its own, which is told too.
template <class... Arguments>
void launch(Queue queue, void (*kernel)(Arguments...), int64_t blocks, int threads, Arguments... arguments) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::invalid_argument("there is too much work for one launch");
  check(cudaSetDevice(queue.device));
  void* addresses[] = {&arguments...};
  check(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), dim3(unsigned(blocks)), dim3(threads),
                         addresses, 0, reinterpret_cast<cudaStream_t>(queue.stream)));
}

}  // namespace

template <class Job>
void launch_items(Queue queue, const Job& job, int64_t count) {
  launch(queue, run_items<Job>, (count + kItemThreads - 1) / kItemThreads, kItemThreads, job, count);
}

template void launch_items(Queue, const DrawCandidates&, int64_t);
template void launch_items(Queue, const HashRows&, int64_t);
template void launch_items(Queue, const FirstOccurrences&, int64_t);
template void launch_items(Queue, const PackRows&, int64_t);

void launch_selection(Queue queue, const LowestK& job) {
  launch(queue, select_rows, job.out.rows, kSelectionThreads, job);
}

}  // namespace flashgcg
