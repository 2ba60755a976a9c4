// What a candidate's new keys and values would do to the loss through the base's later rows.
//
// A task is one key head and a run of windows at the same positions of one base. They share the base's terms,
// and each packed block of its queries and gradients.
#pragma once

#include "cpu/simd/attention.h"

namespace flashgcg {
namespace {

constexpr int64_t kScreenRows = 96;  // of a run, unless one window is longer

template <class T>
class ScreenTask {
 public:
  static int64_t floats_needed(int64_t head_size, int64_t rows) {
    const int64_t width = round_up(head_size, kLanes);
    return rows * (2 * width + 2 * kQueryBlock + 2 * kLanes) + kQueryBlock * width;
  }

  ScreenTask(const ScreenArgs& args, float* memory, int64_t most_rows, int64_t key_head)
      : args_(args),
        size_(args.shape.head_size),
        width_(round_up(size_, kLanes)),
        group_(args.queries.cols / args.own_keys.cols),
        key_head_(key_head),
        keys_(memory),
        values_(keys_ + most_rows * width_),
        scores_(values_ + most_rows * width_),
        effects_(scores_ + most_rows * kQueryBlock),
        totals_(effects_ + most_rows * kQueryBlock),
        squares_(totals_ + most_rows * kLanes),
        panel_(squares_ + most_rows * kLanes) {}

  // Returns the multiply-adds.
  int64_t run(int64_t begin, int64_t end) {
    length_ = entry(kLength, begin), windows_ = end - begin, later_ = entry(kLaterRow, begin);
    int64_t stop = entry(kEndRow, begin);
    if (args_.shape.window) stop = lesser(stop, later_ + args_.shape.window - 1);
    gather(0, args_.shared_keys, args_.shared_values, entry(kBaseSlot, begin));
    for (int64_t i = 0; i < windows_; ++i) {
      gather(i + 1, args_.own_keys, args_.own_values, entry(kOwnSlot, begin + i));
      store(totals_ + i * kLanes, Vec{});
      store(squares_ + i * kLanes, Vec{});
    }
    for (int64_t query = later_ * group_; query < stop * group_; query += kQueryBlock)
      add_queries(query, lesser(kQueryBlock, stop * group_ - query));
    for (int64_t i = 0; i < windows_; ++i) {
      row_of<float>(args_.out, 2 * key_head_)[begin + i] += sum_lanes(load(totals_ + i * kLanes));
      row_of<float>(args_.out, 2 * key_head_ + 1)[begin + i] += sum_lanes(load(squares_ + i * kLanes));
    }
    // The base's own rows are left out, so that a window's count does not depend on its neighbours.
    return 2 * size_ * windows_ * length_ * (stop - later_) * group_;
  }

 private:
  int64_t entry(WindowLine line, int64_t window) const {
    return row_of<int64_t>(args_.windows, line)[window];
  }
  int64_t head(int64_t query) const { return key_head_ * group_ + query % group_; }

  void gather(int64_t place, const Matrix& keys, const Matrix& values, int64_t slot) const {
    for (int64_t i = 0; i < length_; ++i) {
      const int64_t to = (place * length_ + i) * width_;
      copy_words(keys_ + to, row_of<T>(keys, slot + i) + key_head_ * size_, size_);
      copy_words(values_ + to, row_of<T>(values, slot + i) + key_head_ * size_, size_);
    }
  }

  void all_pairs(float* out, const float* left, const Matrix& right, int64_t first, int64_t count) const {
    const T* heads[kQueryBlock];
    const int64_t lanes = round_up(count, kLanes);
    for (int64_t i = 0; i < lanes; ++i)
      heads[i] = i < count ? row_of<T>(right, (first + i) / group_) + head(first + i) * size_ : nullptr;
    pack_panel(panel_, kQueryBlock, heads, lanes, size_);
    multiply<T>({left, width_, 1, panel_, kQueryBlock, out, kQueryBlock, ceil_div(size_, kPerWord<T>), false},
                (windows_ + 1) * length_, lanes);
  }

  void add_queries(int64_t first, int64_t count) const {
    all_pairs(scores_, keys_, args_.queries, first, count);
    all_pairs(effects_, values_, args_.gradients, first, count);
    const int32_t reach = args_.shape.window ? int32_t(args_.shape.window) : INT32_MAX;
    for (int64_t lane = 0; lane < count; lane += kLanes) {
      Vec normaliser = {}, mean = {};
      Ints distance = Ints{} + INT32_MAX;  // from the window's first row
      for (int64_t i = 0; i < lesser(kLanes, count - lane); ++i) {
        const int64_t query = first + lane + i;
        const float* statistics = row_of<float>(args_.statistics, query / group_) + 2 * head(query);
        normaliser[i] = statistics[0], mean[i] = statistics[1];
        distance[i] = int32_t(query / group_ - later_ + length_);
      }
      const Ints real = distance != INT32_MAX;
      const auto sum_window = [&](int64_t place, Vec& mass, Vec& effect) {
        for (int32_t row = 0; row < length_; ++row) {
          const int64_t at = (place * length_ + row) * kQueryBlock + lane;
          const Vec excess = score_of(load(scores_ + at), args_.shape) - normaliser;
          const Vec weight = exp(select(excess > kLargestExcess, splat(kLargestExcess), excess));
          const Ints seen = real & (distance - row < reach);
          mass += select(seen, weight, Vec{});
          effect += select(seen, weight * (load(effects_ + at) - mean), Vec{});
        }
      };
      Vec old_mass = {}, old_effect = {};
      sum_window(0, old_mass, old_effect);
      const Vec rest = maximum(splat(kLeastRest), 1.0f - old_mass);
      for (int64_t i = 0; i < windows_; ++i) {
        Vec mass = rest, effect = -old_effect;
        sum_window(i + 1, mass, effect);
        const Vec term = effect / mass;
        store(totals_ + i * kLanes, load(totals_ + i * kLanes) + term);
        store(squares_ + i * kLanes, load(squares_ + i * kLanes) + term * term);
      }
    }
  }

  // As in python/flashgcg/ops/operands.py.
  static constexpr float kLargestExcess = 60.0f, kLeastRest = 1e-5f;

  const ScreenArgs& args_;
  const int64_t size_, width_, group_, key_head_;
  float *const keys_, *const values_;  // the base's rows, then each window's
  float *const scores_, *const effects_, *const totals_, *const squares_, *const panel_;
  int64_t length_ = 0, windows_ = 0, later_ = 0;
};

int64_t screen(const ScreenArgs& args, int threads) {
  const int64_t windows = args.windows.cols, key_heads = args.own_keys.cols / args.shape.head_size;
  const auto entry = [&](WindowLine line, int64_t at) { return row_of<int64_t>(args.windows, line)[at]; };
  auto* const starts = static_cast<int64_t*>(scratch(kOperandScratch, sizeof(int64_t) * (windows + 1)));
  int64_t runs = 0, most_rows = 0;
  for (int64_t at = 0; at < windows; ++at) {
    bool continues = at > 0 && (at + 1 - starts[runs - 1]) * entry(kLength, at) <= kScreenRows;
    for (int line = kLength; line < kWindowLines; ++line)
      continues = continues && entry(WindowLine(line), at) == entry(WindowLine(line), at - 1);
    if (!continues) starts[runs++] = at;
    most_rows = greater(most_rows, (at + 2 - starts[runs - 1]) * entry(kLength, at));
  }
  starts[runs] = windows;

  int64_t multiply_adds = 0;
  with_element(args.queries, [&](auto element) {
    using Task = ScreenTask<decltype(element)>;
    const int64_t floats = Task::floats_needed(args.shape.head_size, most_rows);
    float* const memory = static_cast<float*>(scratch(kThreadScratch, 4 * threads * floats));
    parallel_for(threads, runs * key_heads, [&](int thread, int64_t task) {
      const int64_t run = task / key_heads;
      Task work(args, memory + thread * floats, most_rows, task % key_heads);
      __atomic_fetch_add(&multiply_adds, work.run(starts[run], starts[run + 1]), __ATOMIC_RELAXED);
    });
  });
  return multiply_adds;
}

}  // namespace
}  // namespace flashgcg
