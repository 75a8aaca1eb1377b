// Top-p truncation of a row of scores, in linear time.
#pragma once

#include "rowwise.h"

namespace ahsd {

struct Candidate {
  float weight;
  int32_t token;
};

// Writes e^(score - the best score) to `weights`, padded to whole vectors, and returns their sum.
inline double softmax_weights(const float* scores, int size, float* weights) {
  auto vector_at = [&](int at) {
    Floats values = widen(scores + at, size - at);
    for (int lane = size - at; lane < kLanes; ++lane) values[lane] = -INFINITY;
    return values;
  };
  Floats peaks = broadcast(-INFINITY);
  for (int at = 0; at < size; at += kLanes) peaks = larger(vector_at(at), peaks);
  const float peak = largest_lane(peaks);
  double total = 0;
  for (int start = 0; start < size; start += 64 * kLanes) {  // fp32 would lose the long tail
    Floats sums{};
    for (int at = start; at < std::min(start + 64 * kLanes, size); at += kLanes) {
      const Floats each = exponential(vector_at(at) - peak);
      store(weights + at, each);
      sums += each;
    }
    total += sum_of_lanes(sums);
  }
  return total;
}

// The least likely tokens become `filler`, up to a probability of `spare` in all. The best stays.
// Both scratch rows have room for all the tokens.
inline void keep_nucleus(const float* scores, int size, double spare, float filler, float* weights,
                         Candidate* candidates, float* kept) {
  const double total = softmax_weights(scores, size, weights);
  if (!(total > 0)) return void(std::copy_n(scores, size, kept));  // NaN, for the caller to find

  // A token below an even share of the spare probability goes for sure.
  const float least = float(std::min(spare * total / size, 1.));
  Candidate* end = candidates;
  for (int at = 0; at < size; at += kLanes) {
    if (largest_lane(load(weights + at)) < least) continue;
    for (int token = at; token < std::min(at + kLanes, size); ++token) {
      *end = {weights[token], token};
      end += weights[token] >= least;
    }
  }

  // Halves the stretch in which the last token of the nucleus lies.
  double needed = total * (1 - spare);
  for (Candidate* first = candidates; end - first > 1;) {
    Candidate* const middle = first + (end - first) / 2;
    std::nth_element(first, middle, end, [](Candidate a, Candidate b) {
      return a.weight != b.weight ? a.weight > b.weight : a.token > b.token;
    });
    double held = 0;
    for (const Candidate* each = first; each < middle; ++each) held += each->weight;
    if (held >= needed) end = middle;
    else first = middle, needed -= held;
  }
  std::fill_n(kept, size, filler);
  for (const Candidate* each = candidates; each < end; ++each)
    kept[each->token] = scores[each->token];
}

}  // namespace ahsd
