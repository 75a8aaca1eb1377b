// A product is shared out in panels: a few outputs, for every token of a chunk.
#pragma once

namespace ahsd {

constexpr int kPanel = 32;

// One token's outputs.
using Totals = float[kPanel];

}  // namespace ahsd
