// Attention's gradient to its queries, and to the keys and values of the same rows.
//
// A task is one sequence and one key head. As in attention.h, scores are held as [key][query].
#pragma once

#include "cpu/simd/attention.h"

namespace flashgcg {
namespace {

template <class T>
class AttentionBackwardTask {
 public:
  static int64_t floats_needed(int64_t head_size, int64_t keys) {
    const int64_t width = round_up(head_size, kLanes);
    return keys * (4 * width + 2 * kQueryBlock) + 4 * kQueryBlock * width;
  }

  AttentionBackwardTask(const AttentionBackwardArgs& args, float* memory, int64_t most_keys, int64_t key_head)
      : args_(args),
        size_(args.shape.head_size),
        width_(round_up(size_, kLanes)),
        group_(args.queries.cols / args.keys.cols),
        key_head_(key_head),
        keys_(memory),
        values_(keys_ + most_keys * width_),
        to_keys_(values_ + most_keys * width_),
        to_values_(to_keys_ + most_keys * width_),
        weights_(to_values_ + most_keys * width_),
        to_scores_(weights_ + most_keys * kQueryBlock),
        queries_(to_scores_ + most_keys * kQueryBlock),
        gradients_(queries_ + kQueryBlock * width_),
        panel_(gradients_ + kQueryBlock * width_),
        to_queries_(panel_ + kQueryBlock * width_) {}

  // Rows [begin, end) are the last positions of one sequence. Returns the multiply-adds.
  int64_t run(int64_t begin, int64_t end) {
    first_own_ = position(begin);
    const int64_t keys = position(end - 1) + 1, start = row_of<int64_t>(args_.plan, kSharedStart)[begin];
    for (int64_t at = first_visible(first_own_); at < keys; ++at) {
      widen(keys_ + at * width_, row_of<T>(args_.keys, start + at) + key_head_ * size_);
      widen(values_ + at * width_, row_of<T>(args_.values, start + at) + key_head_ * size_);
    }
    memset(to_keys_ + first_own_ * width_, 0, 4 * (end - begin) * width_);
    memset(to_values_ + first_own_ * width_, 0, 4 * (end - begin) * width_);
    for (int64_t query = begin * group_; query < end * group_; query += kQueryBlock)
      differentiate(query, lesser(kQueryBlock, end * group_ - query));
    for (int64_t row = begin; row < end; ++row) {
      narrow(row_of<T>(args_.to_keys, row) + key_head_ * size_, to_keys_ + position(row) * width_);
      narrow(row_of<T>(args_.to_values, row) + key_head_ * size_, to_values_ + position(row) * width_);
    }
    return size_ * products_;
  }

 private:
  int64_t position(int64_t row) const { return row_of<int64_t>(args_.plan, kPosition)[row]; }
  int64_t first_visible(int64_t at) const {
    return args_.shape.window ? greater(0, at + 1 - args_.shape.window) : 0;
  }
  int64_t head(int64_t query) const { return key_head_ * group_ + query % group_; }
  T* head_of(const Matrix& matrix, int64_t query) const {
    return row_of<T>(matrix, query / group_) + head(query) * size_;
  }
  void widen(float* to, const T* from) const {
    for (int64_t i = 0; i < size_; i += kLanes) store(to + i, load(from + i, size_ - i));
  }
  void narrow(T* to, const float* from) const {
    for (int64_t i = 0; i < size_; i += kLanes) store(to + i, load(from + i), size_ - i);
  }

  // out[key][query] = left[key] . right[query]
  void all_pairs(float* out, const float* left, int64_t keys, const float* right, int64_t count) const {
    const float* rows[kQueryBlock];
    const int64_t lanes = round_up(count, kLanes);
    for (int64_t i = 0; i < lanes; ++i) rows[i] = right + lesser(i, count - 1) * width_;
    pack_panel(panel_, kQueryBlock, rows, lanes, size_);
    multiply<float>({left, width_, 1, panel_, kQueryBlock, out, kQueryBlock, size_, false}, keys, lanes);
  }

  void differentiate(int64_t first_query, int64_t count) {
    int32_t positions[kQueryBlock];
    for (int64_t i = 0; i < kQueryBlock; ++i)
      positions[i] = int32_t(position((first_query + lesser(i, count - 1)) / group_));
    for (int64_t i = 0; i < count; ++i) {
      widen(queries_ + i * width_, head_of(args_.queries, first_query + i));
      widen(gradients_ + i * width_, head_of(args_.gradient, first_query + i));
    }
    const int64_t begin = first_visible(positions[0]), keys = positions[count - 1] + 1 - begin;
    all_pairs(weights_, keys_ + begin * width_, keys, queries_, count);
    all_pairs(to_scores_, values_ + begin * width_, keys, gradients_, count);
    float peaks[kQueryBlock], masses[kQueryBlock], means[kQueryBlock];
    for (int64_t lane = 0; lane < count; lane += kLanes) {
      Ints last;
      memcpy(&last, positions + lane, sizeof last);
      const Vec sinks = sinks_of(args_.shape, key_head_, group_, first_query + lane);
      through_softmax(lane, keys, last - int32_t(begin), sinks, peaks + lane, masses + lane, means + lane);
    }

    multiply<float>(
        {to_scores_, 1, kQueryBlock, keys_ + begin * width_, width_, to_queries_, width_, keys, false}, count,
        width_);
    const int64_t own = greater(begin, first_own_), skipped = (own - begin) * kQueryBlock;
    multiply<float>({to_scores_ + skipped, kQueryBlock, 1, queries_, width_, to_keys_ + own * width_, width_,
                     count, true},
                    begin + keys - own, width_);
    multiply<float>({weights_ + skipped, kQueryBlock, 1, gradients_, width_, to_values_ + own * width_,
                     width_, count, true},
                    begin + keys - own, width_);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t query = first_query + i, first = first_visible(positions[i]);
      narrow(head_of(args_.to_queries, query), to_queries_ + i * width_);
      float* statistics = row_of<float>(args_.statistics, query / group_) + 2 * head(query);
      statistics[0] = peaks[i] + __builtin_logf(masses[i]), statistics[1] = means[i];
      products_ += 3 * (positions[i] + 1 - first) + 2 * (positions[i] + 1 - greater(first, first_own_));
    }
  }

  // In place: q.k becomes the weights, and g.v the gradient to q.k. `means` gets g.o, the weighted mean of
  // g.v.
  void through_softmax(int64_t lane, int64_t keys, Ints last, Vec sinks, float* peaks, float* masses,
                       float* means) const {
    const AttentionShape shape = args_.shape;
    float *const weights = weights_ + lane, *const to_scores = to_scores_ + lane;
    const Ints before_window = shape.window ? last - int32_t(shape.window) : Ints{} - 1;
    Vec peak = maximum(sinks, splat(-__FLT_MAX__));
    for (int32_t key = 0; key < keys; ++key) {
      const Vec score = select((key <= last) & (key > before_window),
                               score_of(load(weights + key * kQueryBlock), shape), splat(-kInfinity));
      store(weights + key * kQueryBlock, score);
      peak = maximum(score, peak);
    }
    Vec mass = shape.sinks ? exp(sinks - peak) : Vec{}, mean = {};
    for (int64_t at = 0; at < keys * kQueryBlock; at += kQueryBlock) {
      const Vec weight = exp(load(weights + at) - peak);
      mass += weight, mean += weight * load(to_scores + at);
    }
    const Vec share = 1.0f / mass;
    mean *= share;
    for (int64_t at = 0; at < keys * kQueryBlock; at += kQueryBlock) {
      const Vec score = load(weights + at), weight = exp(score - peak) * share;
      Vec slope = splat(shape.scale);
      if (shape.softcap) slope *= maximum(1.0f - score * score / (shape.softcap * shape.softcap), Vec{});
      store(weights + at, weight);
      store(to_scores + at, weight * (load(to_scores + at) - mean) * slope);
    }
    store(peaks, peak), store(masses, mass), store(means, mean);
  }

  const AttentionBackwardArgs& args_;
  const int64_t size_, width_, group_, key_head_;
  float *const keys_, *const values_, *const to_keys_, *const to_values_;  // a row for each position
  float *const weights_, *const to_scores_;
  float *const queries_, *const gradients_, *const panel_, *const to_queries_;
  int64_t first_own_ = 0;  // position of the sequence's first row
  int64_t products_ = 0;   // of a head's length
};

int64_t attention_backward(const AttentionBackwardArgs& args, int threads) {
  const int64_t rows = args.queries.rows, key_heads = args.keys.cols / args.shape.head_size;
  const int64_t* positions = row_of<int64_t>(args.plan, kPosition);
  const int64_t* shared_starts = row_of<int64_t>(args.plan, kSharedStart);
  auto* const starts = static_cast<int64_t*>(scratch(kOperandScratch, sizeof(int64_t) * (rows + 1)));
  int64_t runs = 0, most_keys = 0;
  for (int64_t row = 0; row < rows; ++row) {
    if (row == 0 || shared_starts[row] != shared_starts[row - 1]) starts[runs++] = row;
    most_keys = greater(most_keys, positions[row] + 1);
  }
  starts[runs] = rows;

  int64_t multiply_adds = 0;
  with_element(args.queries, [&](auto element) {
    using Task = AttentionBackwardTask<decltype(element)>;
    const int64_t floats = Task::floats_needed(args.shape.head_size, most_keys);
    float* const memory = static_cast<float*>(scratch(kThreadScratch, 4 * threads * floats));
    parallel_for(threads, runs * key_heads, [&](int thread, int64_t task) {
      const int64_t run = task / key_heads;
      Task work(args, memory + thread * floats, most_keys, task % key_heads);
      __atomic_fetch_add(&multiply_adds, work.run(starts[run], starts[run + 1]), __ATOMIC_RELAXED);
    });
  });
  return multiply_adds;
}

}  // namespace
}  // namespace flashgcg
