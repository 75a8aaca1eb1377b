// What is done to one token's row of numbers: norms, activations, RoPE and ranking.
#pragma once

#include "formats.h"

namespace ahsd {

// Good to about 1e-7. Anything below -87 gives 0.
AHSD_INLINE Floats exponential(Floats x) {
  const Floats bounded = smaller(broadcast(88), x);
  const Floats shifted = multiply_add(bounded, broadcast(1.44269504f), broadcast(kRounder));
  const Floats doublings = shifted - kRounder;
  // ln 2 in two parts, of which the first multiplies exactly.
  Floats rest = multiply_add(doublings, broadcast(-0.693359375f), bounded);
  rest = multiply_add(doublings, broadcast(2.12194440e-4f), rest);
  constexpr float kTaylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
  Floats series = broadcast(1 / 5040.f);
  AHSD_UNROLL
  for (float coefficient : kTaylor) series = multiply_add(series, rest, broadcast(coefficient));
  return x < -87 ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
}

template <class Number>
float dot(const Number* a, const float* b, int size) {
  Floats sums{};
  for (int at = 0; at < size; at += kLanes) {
    sums = multiply_add(widen(a + at, size - at), widen(b + at, size - at), sums);
  }
  return sum_of_lanes(sums);
}

// `to` may be `from`. A norm that the model lacks changes nothing.
inline void rms_norm(const Norm& norm, const float* from, int size, Slice slice, float* to) {
  if (!norm.gain) {
    return void(from != to && std::copy(from + slice.first, from + slice.end, to + slice.first));
  }
  const float scale = 1 / std::sqrt(dot(from, from, size) / size + norm.epsilon);
  for (int at = slice.first; at < slice.end; ++at) to[at] = from[at] * scale * norm.gain[at];
}

inline void rms_norm(const Norm& norm, const float* from, int size, float* to) {
  rms_norm(norm, from, size, {0, size}, to);
}

AHSD_INLINE Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }
AHSD_INLINE Floats silu(Floats x) { return x / (1 + exponential(-x)); }

// Multiplies each value by a function of its gate.
template <class Function>
AHSD_INLINE void apply_gates(float* values, const float* gates, int size, Function function) {
  for (int at = 0; at < size; at += kLanes) {
    const int left = size - at;
    narrow(widen(values + at, left) * function(widen(gates + at, left)), values + at, left);
  }
}

// SiLU is x * sigmoid(x), and the tanh form of GELU is x * sigmoid(a cubic in x).
inline void activate(ActivationKind kind, const float* gate, const float* up, Slice slice,
                     float* to) {
  for (int at = slice.first; at < slice.end; at += kLanes) {
    const int left = slice.end - at;
    const Floats x = widen(gate + at, left);
    const bool is_gelu = kind == ActivationKind::kGeluTanh;
    const Floats logit = is_gelu ? 1.59576912f * (x + 0.044715f * x * x * x) : x;
    narrow(x / (1 + exponential(-logit)) * widen(up + at, left), to + at, left);
  }
}

constexpr int even_lane(int lane) { return 2 * lane; }
constexpr int odd_lane(int lane) { return 2 * lane + 1; }

inline void activate(const Activation& activation, const float* gate_up, int size, Slice slice,
                     float* to) {
  if (activation.kind == ActivationKind::kSquaredRelu) {
    for (int at = slice.first; at < slice.end; ++at) {
      to[at] = gate_up[at] < 0 ? 0 : gate_up[at] * gate_up[at];
    }
    return;
  }
  if (activation.kind != ActivationKind::kClampedSwiglu) {
    return activate(activation.kind, gate_up, gate_up + size, slice, to);
  }
  const Floats limit = broadcast(activation.limit);
  const std::make_integer_sequence<int, kLanes> lanes;
  for (int at = slice.first; at < slice.end; at += kLanes) {
    const int left = 2 * (size - at);
    const Floats first = widen(gate_up + 2 * at, left);
    const Floats second = left > kLanes ? widen(gate_up + 2 * at + kLanes, left - kLanes) : first;
    const Floats gate = smaller(limit, shuffle<even_lane>(first, second, lanes));
    const Floats up = larger(-limit, smaller(limit, shuffle<odd_lane>(first, second, lanes)));
    narrow((up + 1) * gate * sigmoid(activation.alpha * gate), to + at, size - at);
  }
}

// Scales logits, and bends them into a `cap` with tanh unless that is 0.
inline void finish_logits(float* logits, int size, float scale, float cap) {
  for (int at = 0; at < size; at += kLanes) {
    const Floats scaled = widen(logits + at, size - at) * scale;
    narrow(cap ? cap * (2 * sigmoid(scaled * (2 / cap)) - 1) : scaled, logits + at, size - at);
  }
}

// The cosines, and then the sines.
inline void rope_angles(const Rope& rope, const int32_t* positions, float* to) {
  for (int pair = 0; pair < rope.pairs; ++pair) {
    const float angle = float(positions[rope.axes[pair]]) * rope.frequencies[pair];
    to[pair] = std::cos(angle) * rope.scale;
    to[rope.pairs + pair] = std::sin(angle) * rope.scale;
  }
}

inline void apply_rope(const float* angles, int pairs, float* head) {
  for (int pair = 0; pair < pairs; ++pair) {
    const float a = head[pair], b = head[pairs + pair];
    const float cosine = angles[pair], sine = angles[pairs + pair];
    head[pair] = a * cosine - b * sine;
    head[pairs + pair] = b * cosine + a * sine;
  }
}

// The indices of the `count` highest scores, best first. Of equal scores the earlier wins.
inline void rank(const float* scores, int size, int count, int64_t* best) {
  auto insert = [&](int index, int place) {
    for (; place > 0 && scores[index] > scores[best[place - 1]]; --place) {
      best[place] = best[place - 1];
    }
    best[place] = index;
  };
  for (int index = 0; index < count; ++index) insert(index, index);
  constexpr int kStretch = 8 * kLanes;  // nearly all hold nothing good, which one test shows
  for (int start = count; start < size; start += kStretch) {
    if (start + kStretch <= size) {
      Floats peaks = broadcast(-INFINITY);
      AHSD_UNROLL
      for (int at = 0; at < kStretch; at += kLanes)
        peaks = larger(load(scores + start + at), peaks);
      if (largest_lane(peaks) <= scores[best[count - 1]]) continue;
    }
    for (int index = start; index < std::min(start + kStretch, size); ++index) {
      if (scores[index] > scores[best[count - 1]]) insert(index, count - 1);
    }
  }
}

inline void best_few(const float* scores, int size, int count, int64_t* best, float* chances) {
  rank(scores, size, count, best);
  const float peak = scores[best[0]];
  Floats sums{};
  int at = 0;
  for (; at + kLanes <= size; at += kLanes) sums += exponential(load(scores + at) - peak);
  float total = sum_of_lanes(sums);
  for (; at < size; ++at) total += std::exp(scores[at] - peak);
  for (int place = 0; place < count; ++place) {
    chances[place] = std::exp(scores[best[place]] - peak) / total;
  }
}

}  // namespace ahsd
