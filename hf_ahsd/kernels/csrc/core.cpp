// The entry points. setup.py compiles this file once for each instruction set.

#include <array>

#include "cpu.h"
#include "decoder.h"
#include "nucleus.h"
#include "peak.h"

using namespace ahsd;

namespace {

template <class Run>
int unless_out_of_memory(Run run) {
  try {
    run();
    return 0;
  } catch (const std::bad_alloc&) {
    return 1;
  }
}

template <class Value>
using Pair = std::array<Value, 2>;  // for a key and its value

// Calls `visit` with each cell's block, its index there, scratch rows, and its places in the
// states.
template <class Visit>
int each_cell(const Threads& threads, const Cache& cache, int layer, int first, int count,
              Visit visit) {
  return unless_out_of_memory([&] {
    const int64_t heads = cache.layers[layer].heads, size = cache.layers[layer].head_size;
    const Rows<float> scratch(2 * threads.count, size);
    in_parallel(threads, [&](Worker& worker) {
      const Pair<float*> floats{scratch[2 * worker.index], scratch[2 * worker.index + 1]};
      worker.share(heads, [&](int head) {
        with_cache_type(cache, [&](auto number) {
          for (int at = 0, cell = first; at < count; ++at, ++cell) {
            const HeadBlock<decltype(number)> block(cache, 0, layer, head, cell / kBlockCells);
            const int64_t place = (int64_t{head} * count + at) * size;
            visit(block, cell % kBlockCells, floats, {place, place + heads * count * size});
          }
        });
      });
    });
  });
}

}  // namespace

int ahsd_version() { return kVersion; }

int ahsd_supports(const char* instruction_set) {
  return std::string_view(instruction_set) == "reference" || can_run(instruction_set);
}

int ahsd_quantize(const Threads* threads, const Matrix* floats, uint8_t* panels) {
  return unless_out_of_memory([&] {
    in_parallel(*threads, [&](Worker& worker) {
      worker.share(ceil_div(floats->outputs, kPanel),
                   [&](int panel) { quantize_panel(*floats, panel, panels); });
    });
  });
}

int ahsd_linear(const Threads* threads, const Projection* projection, const void* inputs, Type type,
                int32_t tokens, float* outputs) {
  return unless_out_of_memory([&] {
    const int size = projection->parts[0].inputs;
    const Projector projector(threads->count, tokens, size);
    auto fill = [&](int64_t token, Slice slice, float* to) {
      read_floats(inputs, type, token * size + slice.first, slice.size(), to + slice.first);
    };
    in_parallel(*threads, [&](Worker& worker) {
      projector.project(worker, *projection, tokens, fill, outputs, outputs_of(*projection));
    });
  });
}

int ahsd_decode(const Threads* threads, const Decoder* model, const Cache* cache,
                const Batch* batch, float* logits) {
  return unless_out_of_memory([&] {
    with_cache_type(*cache, [&](auto number) {
      const int workers = useful_workers(threads->count, *model, batch->token_count);
      const Pass<decltype(number)> pass(workers, *model, *cache, *batch);
      in_parallel(*threads, workers, [&](Worker& worker) { pass.run(worker, logits); });
    });
  });
}

int ahsd_commit_guesses(const Threads* threads, const Cache* cache, const int32_t* guesses,
                        int32_t count) {
  return unless_out_of_memory([&] {
    in_parallel(*threads, [&](Worker& worker) { commit_guesses(worker, *cache, guesses, count); });
  });
}

int ahsd_move_cells(const Threads* threads, const Cache* cache, const Move* moves, int32_t count) {
  auto move_in_layer = [&](int layer) {
    with_cache_type(*cache, [&](auto number) {
      for (int head = 0; head < cache->layers[layer].heads; ++head) {
        auto block = [&](int cell) {
          return HeadBlock<decltype(number)>(*cache, 0, layer, head, cell / kBlockCells);
        };
        for (const Move* move = moves; move < moves + count; ++move) {
          block(move->target)
              .copy_cell(block(move->source), move->source % kBlockCells,
                         move->target % kBlockCells);
        }
      }
    });
  };
  return unless_out_of_memory([&] {
    in_parallel(*threads, [&](Worker& worker) { worker.share(cache->layer_count, move_in_layer); });
  });
}

int ahsd_read_cells(const Threads* threads, const Cache* cache, int32_t layer, int32_t first,
                    int32_t count, void* states) {
  const int size = cache->layers[layer].head_size;
  auto read = [&](auto block, int cell, Pair<float*> floats, Pair<int64_t> places) {
    block.read(cell, floats[0], floats[1]);
    for (int part : {0, 1}) write_floats(floats[part], size, states, cache->type, places[part]);
  };
  return each_cell(*threads, *cache, layer, first, count, read);
}

int ahsd_write_cells(const Threads* threads, const Cache* cache, int32_t layer, int32_t first,
                     int32_t count, const void* states) {
  const int size = cache->layers[layer].head_size;
  auto write = [&](auto block, int cell, Pair<float*> floats, Pair<int64_t> places) {
    for (int part : {0, 1}) read_floats(states, cache->type, places[part], size, floats[part]);
    block.write(cell, floats[0], floats[1]);
  };
  return each_cell(*threads, *cache, layer, first, count, write);
}

int ahsd_best_few(const Threads* threads, const float* scores, int32_t rows, int32_t size,
                  int32_t count, int64_t* tokens, float* probabilities) {
  return unless_out_of_memory([&] {
    in_parallel(*threads, [&](Worker& worker) {
      worker.share(rows, [&](int64_t row) {
        best_few(scores + row * size, size, count, tokens + row * count,
                 probabilities + row * count);
      });
    });
  });
}

int ahsd_keep_nucleus(const Threads* threads, const float* scores, int32_t rows, int32_t size,
                      const Nucleus* nucleus, float* kept) {
  return unless_out_of_memory([&] {
    const Rows<float> weights(threads->count, round_up(size, kLanes));
    const Rows<Candidate> candidates(threads->count, size);
    in_parallel(*threads, [&](Worker& worker) {
      worker.share(rows, [&](int64_t row) {
        keep_nucleus(scores + row * size, size, nucleus->spare, nucleus->filler,
                     weights[worker.index], candidates[worker.index], kept + row * size);
      });
    });
  });
}

int ahsd_multiply_in_registers(const Threads* threads, int32_t millions, int32_t* sums) {
  return unless_out_of_memory([&] {
    in_parallel(*threads, [&](Worker& worker) {
      worker.share(threads->count, [&](int task) { sums[task] = multiply_in_registers(millions); });
    });
  });
}
