// The int8 products that this CPU can do at most: a tile's arithmetic, with no memory traffic.
#pragma once

#include "quantized_product.h"

namespace ahsd {

// Does about `millions` million products, and returns a sum that depends on them all.
inline int32_t multiply_in_registers(int millions) {
  constexpr int kDots = Int8Dot::kTokens * Int8Dot::kVectors;
  Int8Dot dots[kDots];
  AHSD_UNROLL
  for (Int8Dot& dot : dots) dot.open_with(0);
  Ints weights = Ints{} + 3, sums{};
  for (int64_t left = millions * int64_t{1000000} / (kDots * kLanes * kStep); left > 0; --left) {
    AHSD_UNROLL
    for (Int8Dot& dot : dots) {
      forget_value(weights);
      dot.add(weights, Ints{} + 5);
    }
  }
  AHSD_UNROLL
  for (const Int8Dot& dot : dots) sums = sums ^ dot.close(Ints{});
  return sums[0];
}

}  // namespace ahsd
