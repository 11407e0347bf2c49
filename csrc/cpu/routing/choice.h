// Which form of the kernel routes a call's stored votes. The limits are where the two forms were
// measured to be level. The threads play no part, so that they change no bit.
#pragma once

#include "cpu/runtime.h"

namespace capsroute {

// Whether a lane is to be a sample, with vectors of `lanes` numbers. That costs a transposition of
// the votes, and saves the other form's padding of D and its fixed work for each sample.
inline bool prefers_samples_in_lanes(const Problem& p, int lanes) {
  const bool mostly_full = 4 * p.B >= 3 * lanes * ceil_div(p.B, lanes);
  if (!mostly_full) return false;
  const double numbers = double(p.I) * p.J * p.D;
  if (p.D % lanes == 0) return numbers <= 512 || (p.D <= 16 && (p.I <= 4 || numbers <= 1024));
  // Past these sizes a group of samples is far too large for L2.
  return numbers <= (p.D < 8 ? 65536 : p.D < 32 ? 8192 : 1024);
}

}  // namespace capsroute
