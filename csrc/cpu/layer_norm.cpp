// Layer and RMS norm on the CPU: the division among threads, and the parameters' gradients.
#include "cpu/layer.h"

namespace fastnorm::cpu {
namespace {

// Calls `body(set, its tasks)` for each set in a worker's share.
template <class Body>
void for_sets(const LayerProblem& problem, int64_t tasks, int64_t worker, int64_t workers,
              Body body) {
  const Range own = Range{0, tasks}.part(worker, workers);
  const int64_t per_set = tasks / problem.sets;
  for (int64_t first = own.first, set = first / per_set; first < own.end(); ++set) {
    const int64_t end = std::min((set + 1) * per_set, own.end());
    body(set, Range{first, end - first});
    first = end;
  }
}

// Calls `work(set + worker, piece)` in parallel. No two pieces have the same number.
template <class Work>
void run_pieces(const LayerCall& call, Runtime& runtime, int64_t workers, int64_t tasks,
                Work work) {
  const int64_t width = call.problem.width;
  runtime.parallel(workers, [&](int64_t worker) {
    const Arrays lines(2, width);
    for_sets(call.problem, tasks, worker, workers, [&](int64_t set, const Range& own) {
      read_lines(call.affine, set, width, lines[0], lines[1]);
      work(set + worker, Piece{own, lines[0], lines[1]});
    });
    finish_streaming();
  });
}

}  // namespace

void run_forward(const LayerForward& call, Runtime& runtime, int64_t workers, int64_t tasks,
                 const std::function<void(const Piece&)>& work) {
  run_pieces(call, runtime, workers, tasks, [&](int64_t, const Piece& piece) { work(piece); });
}

void run_backward(const LayerBackward& call, Runtime& runtime, int64_t workers, int64_t tasks,
                  const std::function<void(const Piece&, ParameterSums&)>& work) {
  const int64_t width = call.problem.width, sets = call.problem.sets;
  const Arrays pieces(2 * (sets + workers - 1), width);
  run_pieces(call, runtime, workers, tasks, [&](int64_t number, const Piece& piece) {
    ParameterSums sums(width, pieces[2 * number], pieces[2 * number + 1]);
    work(piece, sums);
    sums.finish();
  });
  if (!call.gradients) return;

  // Each set's total is gathered in its first piece.
  std::vector<int64_t> firsts;
  for (int64_t worker = 0; worker < workers; ++worker) {
    for_sets(call.problem, tasks, worker, workers, [&](int64_t set, const Range&) {
      if (set == static_cast<int64_t>(firsts.size())) return firsts.push_back(set + worker);
      for (int array = 0; array < 2; ++array) {
        float* const total = pieces[2 * firsts[set] + array];
        std::transform(total, total + width, pieces[2 * (set + worker) + array], total,
                       std::plus<float>());
      }
    });
  }
  if (!call.affine.modulated()) {
    write_parameter(pieces[0], width, call.gradients.bias);
    write_parameter(pieces[1], width, call.gradients.weight);
    return;
  }
  GradientWriter writer(call.affine, call.gradients, width);
  for (int64_t set = 0; set < sets; ++set) {
    writer.add(set, pieces[2 * firsts[set]], pieces[2 * firsts[set] + 1], nullptr);
  }
  writer.finish();
}

}  // namespace fastnorm::cpu

namespace fastnorm {

void run(const LayerForward& call, Runtime& runtime) {
  call.problem.inner == 1 ? cpu::run_rows(call, runtime) : cpu::run_columns(call, runtime);
}

void run(const LayerBackward& call, Runtime& runtime) {
  call.problem.inner == 1 ? cpu::run_rows(call, runtime) : cpu::run_columns(call, runtime);
}

}  // namespace fastnorm
