// The kernels' one argument.
#pragma once

#include <algorithm>

#include "plan.h"

namespace capsroute::cuda {

// The arrays with a number for each route, which go through the pipeline beside the votes.
struct Sides {
  struct Array {
    Strided<3> bytes;  // [B, I, J], with strides in bytes
    int size;          // of an element
  };

  Array arrays[3]{};
  int count = 0;
  int logits, mask, grad_couplings;  // where each that is given starts, after a stage's votes

  Sides(const Problem& p, int bytes_for_each) {
    logits = bytes_for_each * add(p.logits, std::max(4, size_of(p.dtype)));
    mask = bytes_for_each * add(by_route(p.mask), 1);
    grad_couplings = bytes_for_each * add(p.grad_couplings, size_of(p.dtype));
  }

  CAPSROUTE_INLINE static Strided<3> by_route(const Strided<2>& by_input) {
    return {by_input.data, {by_input.stride[0], by_input.stride[1], 0}};
  }

 private:
  int add(Strided<3> array, int size) {
    if (!array.data) return -1;
    for (int64_t& stride : array.stride) stride *= size;
    arrays[count] = {array, size};
    return count++;
  }
};

struct Job {
  Problem problem;
  Plan plan;
  Sides sides;
  char* workspace = nullptr;

  Job(const Problem& problem, const Plan& plan)
      : problem(problem), plan(plan), sides(problem, plan.side_bytes) {}
};

}  // namespace capsroute::cuda
