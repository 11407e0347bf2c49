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
    // The low bits of the address of the aligned word inside which the array ends, or 1 if it ends
    // with a whole word. Elements in any word with these bits are copied byte by byte.
    uint32_t cut_word;
  };

  Array arrays[3]{};
  int count = 0;
  int logits, mask, grad_couplings;  // where each that is given starts, after a stage's votes

  Sides(const Problem& p, int bytes_for_each) {
    logits = bytes_for_each * add(p, p.logits, word_bytes(p));
    mask = bytes_for_each * add(p, by_route(p.mask), 1);
    grad_couplings = bytes_for_each * add(p, p.grad_couplings, size_of(p.dtype));
  }

  CAPSROUTE_INLINE static Strided<3> by_route(const Strided<2>& by_input) {
    return {by_input.data, {by_input.stride[0], by_input.stride[1], 0}};
  }

 private:
  static int word_bytes(const Problem& p) { return std::max(4, size_of(p.dtype)); }

  int add(const Problem& p, Strided<3> array, int size) {
    if (!array.data) return -1;
    for (int64_t& stride : array.stride) stride *= size;
    const int64_t* stride = array.stride;
    const int64_t last = (p.B - 1) * stride[0] + (p.I - 1) * stride[1] + (p.J - 1) * stride[2];
    const uintptr_t end = reinterpret_cast<uintptr_t>(array.data) + last + size;
    const int part = end % word_bytes(p);
    arrays[count] = {array, size, part ? uint32_t(end - part) : 1};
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
