// A mixture of experts, as steps of a parallel region. Tokens are gathered by expert, so that a
// chunk reads each expert that it touches only once.
#pragma once

#include "chunk.h"
#include "linear.h"

namespace ahsd {

// A pick is one of a token's experts. A token's picks are neighbours, best first.
class ExpertsStep {
 public:
  ExpertsStep(int threads, const Experts& shape, const Activations& rows, int most_tokens)
      : rows_(rows),
        count_(shape.count),
        active_(shape.active),
        inner_(shape.down.inputs),
        picks_(most_tokens * active_),
        scratch_(threads, round_up(std::max(rows.hidden_size, inner_), kBlock)),
        scores_(most_tokens, 2 * count_),
        chosen_(1, picks_),
        weights_(1, picks_),
        seats_(1, picks_),
        jobs_(1, picks_),
        tallies_(3, count_),
        tokens_(picks_, std::max(rows.hidden_size, inner_)),
        products_(picks_, std::max(rows.hidden_size, 2 * inner_)) {}

  bool suits(const Experts& experts) const {
    return experts.count == count_ && experts.active == active_ && experts.down.inputs == inner_;
  }

  // Runs each token's experts on the residual stream, and keeps their results for `combine`.
  void run(Worker& worker, const Projector& projector, const Experts& experts, int tokens) const {
    const int picks = tokens * active_, size = rows_.hidden_size;
    float* const row = scratch_[worker.index];
    auto for_router = [&](int token, Slice slice, float* to) {
      rms_norm(experts.before_router, rows_.hidden[token], size, slice, to);
    };
    projector.project(worker, experts.router, tokens, for_router, scores_[0], scores_.stride());
    worker.share(tokens > 1 ? tokens : 0, [&](int token) { route(experts, token); });
    worker.share(1, [&](int) {
      if (tokens == 1) route(experts, 0);
      seat(picks);
    });
    share_slices(worker, tokens, size, format_of(experts.gate_up).reorders,
                 [&](int token, Slice slice) {
                   rms_norm(experts.before, rows_.hidden[token], size, slice, row);
                   put(experts.gate_up, row, slice, token * active_, active_);
                 });
    multiply(worker, experts.gate_up, picks);
    share_slices(worker, picks, inner_, format_of(experts.down).reorders,
                 [&](int pick, Slice slice) {
                   activate(experts.activation, product(pick), inner_, slice, row);
                   put(experts.down, row, slice, pick, 1);
                 });
    multiply(worker, experts.down, picks);
  }

  // The weighted sum of a token's experts, in an order that no other token can change.
  void combine(int token, float* to) const {
    const int size = rows_.hidden_size;
    std::fill_n(to, size, 0);
    for (int pick = token * active_; pick < (token + 1) * active_; ++pick) {
      const float *result = product(pick), weight = weights_[0][pick];
      for (int at = 0; at < size; ++at) to[at] += weight * result[at];
    }
  }

 private:
  // One expert's product for the `count` seats from `first` on.
  struct Job {
    int expert, first, count;
  };

  float* product(int pick) const {
    return products_[seats_[0][pick].first + seats_[0][pick].index];
  }
  int& job_count() const { return tallies_[2][0]; }

  void route(const Experts& experts, int token) const {
    int64_t* const chosen = chosen_[0] + token * active_;
    float* const weights = weights_[0] + token * active_;
    if (experts.choice_biases) choose_by_sigmoid(experts, scores_[token], chosen, weights);
    else best_few(scores_[token], count_, active_, chosen, weights);
    float total = 0;
    for (int at = 0; at < active_; ++at) total += weights[at];
    for (int at = 0; at < active_; ++at) {
      if (experts.renormalizes) weights[at] /= total;
      if (experts.scales) weights[at] *= experts.scales[chosen[at]];
    }
  }

  // The second half of a token's `scores` is scratch.
  void choose_by_sigmoid(const Experts& experts, float* scores, int64_t* chosen,
                         float* weights) const {
    float* const biased = scores + count_;
    for (int at = 0; at < count_; ++at) {
      scores[at] = 1 / (1 + std::exp(-scores[at]));
      biased[at] = scores[at] + experts.choice_biases[at];
    }
    rank(biased, count_, active_, chosen);
    for (int at = 0; at < active_; ++at) weights[at] = scores[chosen[at]];
  }

  // Sorts the picks by expert. An expert with more than a stack of them gets several even jobs.
  void seat(int picks) const {
    int *const counts = tallies_[0], *const first_jobs = tallies_[1];
    Seat* const seats = seats_[0];
    std::fill_n(counts, count_, 0);
    for (int pick = 0; pick < picks; ++pick) seats[pick].index = counts[chosen_[0][pick]]++;
    job_count() = 0;
    for (int expert = 0, first = 0; expert < count_; first += counts[expert++]) {
      first_jobs[expert] = job_count();
      const int count = counts[expert], longest = Split(count, kStack).length(0);
      for (int start = 0; start < count; start += longest) {
        jobs_[0][job_count()++] = {expert, first + start, std::min(longest, count - start)};
      }
    }
    for (int pick = 0; pick < picks; ++pick) {
      const Job* jobs = jobs_[0] + first_jobs[chosen_[0][pick]];
      const int order = seats[pick].index, longest = jobs->count;
      seats[pick] = {jobs[order / longest].first, order % longest, jobs[order / longest].count};
    }
  }

  // Gives a slice of a row to the `count` picks from `first` on.
  void put(const Matrix& experts, float* row, Slice slice, int first, int count) const {
    pad_to_block(row, slice);
    const Seat* const seats = seats_[0];
    if (!format_of(experts).has_own_tokens)
      return tokens_.put(experts, row, slice, seats + first, count);
    for (int pick = first; pick < first + count; ++pick) {
      tokens_.put(expert_of(experts, chosen_[0][pick]), row, slice, seats + pick, 1);
    }
  }

  // A worker that comes late may find the jobs of a later layer, so the number of tasks must not
  // depend on them. The real work is spread evenly over as many tasks as there could be.
  void multiply(Worker& worker, const Matrix& experts, int picks) const {
    const int panels = ceil_div(experts.outputs, kPanel);
    const int tasks = std::min(picks, count_ + picks / kStack) * panels;
    worker.share(tasks, [&](int64_t task) {
      const int64_t work = int64_t{job_count()} * panels;
      for (int at = int(task * work / tasks); at < (task + 1) * work / tasks; ++at) {
        const Job& job = jobs_[0][at / panels];
        const Matrix matrix = expert_of(experts, job.expert);
        alignas(kCacheLine) Totals totals[kStack];
        tokens_.multiply(matrix, at % panels, job.first, job.count, totals);
        write_panel(matrix, at % panels, totals, job.count, products_[job.first],
                    products_.stride());
      }
    });
  }

  static Matrix expert_of(Matrix experts, int64_t expert) {
    const int64_t bytes = format_of(experts).bytes(experts);
    experts.weights = static_cast<const uint8_t*>(experts.weights) + expert * bytes;
    if (experts.bias) experts.bias += expert * experts.outputs;
    return experts;
  }

  const Activations& rows_;
  const int count_, active_, inner_, picks_;
  Rows<float> scratch_, scores_;
  Rows<int64_t> chosen_;
  Rows<float> weights_;
  Rows<Seat> seats_;
  Rows<Job> jobs_;
  Rows<int> tallies_;
  TokenBuffer tokens_;
  Rows<float> products_;  // by seat: the gates and ups, and then the results
};

}  // namespace ahsd
