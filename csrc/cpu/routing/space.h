// The space that the sweeps work in. For routing it is the votes' own, that of the output capsules.
// layer/projection.h has the other one, with the same members.
#pragma once

#include "cpu/simd/vectors.h"

namespace capsroute::CAPSROUTE_SET {

struct VoteSpace {
  static constexpr bool kProjects = false;
  // The call with the output capsules' D. The sweeps' own Problem may have another.
  const Problem& outputs;
};

}  // namespace capsroute::CAPSROUTE_SET
