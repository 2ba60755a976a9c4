#include "cpu/threads.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>
#include <system_error>
#include <thread>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace flashgcg {
namespace {

constexpr std::align_val_t kCacheLine{64};

#ifdef __SANITIZE_ADDRESS__
constexpr bool kExactScratch = true;  // slack left by an earlier call would hide an overrun
#else
constexpr bool kExactScratch = false;
#endif

struct alignas(64) Share {
  std::atomic<int64_t> next;
  int64_t end;
};

struct AlignedDelete {
  void operator()(void* memory) const { ::operator delete(memory, kCacheLine); }
};

struct Buffer {
  std::unique_ptr<void, AlignedDelete> memory;
  int64_t bytes = -1;
};

}  // namespace

void run_tasks(int threads, int64_t count, void (*task)(const void*, int, int64_t), const void* context) {
  if (threads == 1 || count <= 1) {
    for (int64_t i = 0; i < count; ++i) task(context, 0, i);
    return;
  }
  std::vector<Share> shares(threads);
  for (int t = 0; t < threads; ++t) {
    shares[t].next = count * t / threads;
    shares[t].end = count * (t + 1) / threads;
  }
  const auto work = [&](int thread) {
    for (int hop = 0; hop < threads; ++hop) {
      Share& share = shares[(thread + hop) % threads];
      for (int64_t i; (i = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;)
        task(context, thread, i);
    }
  };
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
  work(omp_get_thread_num());
#else
  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  try {
    for (int t = 1; t < threads; ++t) helpers.emplace_back(work, t);
  } catch (const std::system_error&) {
    // The threads that did start take over the other shares.
  }
  work(0);
  for (std::thread& helper : helpers) helper.join();
#endif
}

void* scratch(ScratchSlot slot, int64_t bytes) {
  thread_local Buffer buffers[kScratchSlots];
  Buffer& buffer = buffers[slot];
  if (kExactScratch || bytes > buffer.bytes) {
    buffer = {};
    buffer.memory.reset(::operator new(std::max<int64_t>(bytes, 1), kCacheLine));
    buffer.bytes = bytes;
  }
  return buffer.memory.get();
}

}  // namespace flashgcg
