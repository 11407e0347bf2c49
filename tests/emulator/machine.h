// A strict GPU on the host. Each thread is a fiber that runs until it must wait for others.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "cuda/device/grid.h"
#include "cuda/routing/plan.h"

namespace capsroute::emulator {

// Memory filled with NaN bits, whose end touches a page that faults. Writes just outside it that
// do not reach such a page are caught by `intact`.
class Guarded {
 public:
  // The data starts `misalignment` bytes past a multiple of 16.
  explicit Guarded(size_t bytes, size_t misalignment = 0);
  Guarded(const Guarded&) = delete;
  ~Guarded();

  char* data() const { return data_; }
  bool intact() const;
  void revoke();

 private:
  size_t bytes_, mapped_;
  char *map_, *data_;
};

struct Launch {
  std::function<void()> kernel;
  cuda::Grid grid;
  cuda::Team team = cuda::Team::kBlock;
  int team_blocks = 1;
};

// Decides the order in which blocks, warps and lanes run.
inline unsigned seed;
inline int64_t launches;

// Runs every block. Throws std::runtime_error on a fault.
void run_kernel(const Launch& launch);

// For the running thread.
enum class Scope { kWarp, kBlock, kCluster, kGrid };
struct Site {
  const char* file = __builtin_FILE();
  int line = __builtin_LINE();
};
int thread_index();
int block_index();
char* shared_memory();
// All threads in the scope must arrive from the same line. Returns whether any voted true.
bool barrier(Scope scope, Site site, bool vote = false);
uint64_t exchange(uint64_t value, int lane, Site site);
const void* in_peer(const void* address, int rank);
void start_copy(void* shared, const void* source, int bytes, int read);  // the rest is zeros
void commit_copies();
void land_copies(size_t pending);

}  // namespace capsroute::emulator
