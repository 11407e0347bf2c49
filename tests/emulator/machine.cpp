#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include "machine.h"

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <memory>
#include <numeric>
#include <queue>
#include <random>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

namespace capsroute::emulator {
namespace {

using cuda::kWarp;
using cuda::Team;

constexpr char kPoison = -1;
constexpr size_t kStackBytes = 64 << 10;
const size_t kPage = sysconf(_SC_PAGESIZE);

struct Thread;

struct Barrier {
  std::vector<Thread*> waiting;
  Site site;
  bool vote = false;
};

struct Warp {
  Barrier barrier;
  uint64_t values[2][kWarp];  // by parity, as a lane may reach the next shuffle early
};

struct Block {
  int index;
  Guarded shared;
  Barrier barrier;
  std::vector<Warp> warps;
  int running;

  Block(int index, const cuda::Grid& grid)
      : index(index),
        shared(grid.shared_bytes),
        warps(grid.threads / kWarp),
        running(grid.threads) {}
};

std::set<uintptr_t> array_ends;  // of every Guarded

struct Copy {
  void* to;
  const void* from;
  int bytes, read;
};

struct Thread {
  Block* block;
  int index;
  int priority;
  bool started = false, vote = false, parity = false;
  jmp_buf context;
  std::deque<std::vector<Copy>> copies = {{}};  // committed groups, then the open one
};

// One team's blocks, which run at once. The runnable thread of the highest priority always goes
// next, so some warp and some block are as far ahead of the others as barriers let them be.
class Machine {
 public:
  static inline thread_local Machine* current;

  const Launch& launch;
  std::deque<Block> blocks;
  Thread* thread = nullptr;
  Barrier team_barrier;
  bool team_has_met = false;

  Machine(const Launch& launch, int first_block, int count, char* stacks)
      : launch(launch), random_(seed), stacks_(stacks) {
    const int size = launch.grid.threads;
    threads_.resize(count * size);
    const std::vector<int> block_order = order(count);
    for (int b = 0; b < count; ++b) {
      Block& block = blocks.emplace_back(first_block + b, launch.grid);
      const std::vector<int> warp_order = order(size / kWarp), lane_order = order(kWarp);
      for (int t = 0; t < size; ++t) {
        Thread& thread = threads_[b * size + t];
        thread.block = &block;
        thread.index = t;
        thread.priority =
            block_order[b] * size + warp_order[t / kWarp] * kWarp + lane_order[t % kWarp];
        runnable_.push(&thread);
      }
    }
  }

  void run() {
    current = this;
    while (!runnable_.empty() && fault_.empty()) {
      thread = runnable_.top();
      runnable_.pop();
      resume();
    }
    if (!fault_.empty()) throw std::runtime_error("emulator: " + fault_);
    for (const Block& block : blocks) {
      if (block.running) throw std::runtime_error("emulator: not every thread reaches a barrier");
    }
  }

  void require(bool condition, const char* fault) {
    if (condition) return;
    fault_ = fault;
    _longjmp(scheduler_, 1);
  }

  bool wait(Barrier& barrier, size_t count, Site site, bool vote) {
    if (barrier.waiting.empty()) barrier.site = site, barrier.vote = false;
    require(barrier.site.line == site.line && !std::strcmp(barrier.site.file, site.file),
            "threads meet at different barriers");
    barrier.vote |= vote;
    barrier.waiting.push_back(thread);
    if (barrier.waiting.size() == count) {
      for (Thread* waiter : barrier.waiting) {
        waiter->vote = barrier.vote;
        runnable_.push(waiter);
      }
      barrier.waiting.clear();
    }
    if (!_setjmp(thread->context)) _longjmp(scheduler_, 1);
    return thread->vote;
  }

 private:
  struct Lower {
    bool operator()(const Thread* a, const Thread* b) const { return a->priority < b->priority; }
  };

  // Seeds 0 and 1 are the two extremes; the rest are shuffles.
  std::vector<int> order(int count) {
    std::vector<int> ranks(count);
    std::iota(ranks.begin(), ranks.end(), 0);
    if (seed == 0) std::reverse(ranks.begin(), ranks.end());
    if (seed > 1) std::shuffle(ranks.begin(), ranks.end(), random_);
    return ranks;
  }

  // ucontext makes the fibers. Switches use longjmp, which needs no system call.
  __attribute__((noinline)) void resume() {
    if (_setjmp(scheduler_)) return;
    if (thread->started) _longjmp(thread->context, 1);
    thread->started = true;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {};
    context.uc_stack.ss_sp = stacks_ + (thread - threads_.data()) * kStackBytes;
    context.uc_stack.ss_size = kStackBytes;
    makecontext(&context, [] { current->live(); }, 0);
    setcontext(&context);
  }

  void live() {
    launch.kernel();
    for (const auto& group : thread->copies) require(group.empty(), "a copy outlives its thread");
    Block& block = *thread->block;
    if (--block.running == 0) {
      require(block.shared.intact(), "a write outside shared memory");
      block.shared.revoke();
    }
    _longjmp(scheduler_, 1);
  }

  std::mt19937 random_;
  std::vector<Thread> threads_;
  char* stacks_;
  std::priority_queue<Thread*, std::vector<Thread*>, Lower> runnable_;
  jmp_buf scheduler_;
  std::string fault_;
};

Machine& machine() { return *Machine::current; }
Thread& self() { return *machine().thread; }
Warp& own_warp() { return self().block->warps[self().index / kWarp]; }

size_t shared_offset(const void* address, size_t bytes) {
  const size_t offset = static_cast<const char*>(address) - shared_memory();
  const size_t size = machine().launch.grid.shared_bytes;
  machine().require(offset < size && offset + bytes <= size, "an address outside shared memory");
  return offset;
}

}  // namespace

Guarded::Guarded(size_t bytes, size_t misalignment) : bytes_(bytes) {
  const size_t padded = (misalignment + bytes + 15) / 16 * 16;
  mapped_ = (padded + kPage - 1) / kPage * kPage + 2 * kPage;
  map_ = static_cast<char*>(mmap(nullptr, mapped_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (map_ == MAP_FAILED) throw std::bad_alloc();
  mprotect(map_ + kPage, mapped_ - 2 * kPage, PROT_READ | PROT_WRITE);
  std::memset(map_ + kPage, kPoison, mapped_ - 2 * kPage);
  data_ = map_ + mapped_ - kPage - padded + misalignment;
  array_ends.insert(uintptr_t(data_ + bytes_));
}

Guarded::~Guarded() {
  array_ends.erase(uintptr_t(data_ + bytes_));
  munmap(map_, mapped_);
}

bool Guarded::intact() const {
  const auto poisoned = [](char byte) { return byte == kPoison; };
  return std::all_of(map_ + kPage, data_, poisoned) &&
         std::all_of(data_ + bytes_, map_ + mapped_ - kPage, poisoned);
}

void Guarded::revoke() { mprotect(map_, mapped_, PROT_NONE); }

void run_kernel(const Launch& launch) {
  const auto [total, threads, shared_bytes] = launch.grid;
  if (total < 1 || threads < 1 || threads > 1024 || threads % kWarp) {
    throw std::runtime_error("emulator: a launch that no GPU takes");
  }
  ++launches;
  const int together = launch.team == Team::kGrid ? total : launch.team_blocks;
  const std::unique_ptr<char[]> stacks(new char[together * threads * kStackBytes]);
  for (int first = 0; first < total; first += together) {
    Machine(launch, seed % 2 ? total - together - first : first, together, stacks.get()).run();
  }
}

int thread_index() { return self().index; }
int block_index() { return self().block->index; }
char* shared_memory() { return self().block->shared.data(); }

bool barrier(Scope scope, Site site, bool vote) {
  Machine& m = machine();
  const int threads = m.launch.grid.threads;
  if (scope == Scope::kWarp) return m.wait(own_warp().barrier, kWarp, site, vote);
  if (scope == Scope::kBlock) return m.wait(self().block->barrier, threads, site, vote);
  m.require(m.launch.team == (scope == Scope::kCluster ? Team::kCluster : Team::kGrid),
            "a barrier that the launch does not allow");
  m.wait(m.team_barrier, m.blocks.size() * threads, site, vote);
  m.team_has_met = true;
  return false;
}

uint64_t exchange(uint64_t value, int lane, Site site) {
  uint64_t* const values = own_warp().values[self().parity ^= true];
  values[self().index % kWarp] = value;
  barrier(Scope::kWarp, site);
  return values[lane & (kWarp - 1)];
}

const void* in_peer(const void* address, int rank) {
  Machine& m = machine();
  m.require(m.launch.team == Team::kCluster && size_t(rank) < m.blocks.size(), "no such peer");
  m.require(m.team_has_met, "a peer is read before it is known to have started");
  m.require(m.blocks[rank].running > 0, "a peer is read after it has ended");
  return m.blocks[rank].shared.data() + shared_offset(address, 1);
}

void start_copy(void* shared, const void* source, int bytes, int read) {
  shared_offset(shared, bytes);
  machine().require((uintptr_t(shared) | uintptr_t(source)) % bytes == 0, "a misaligned copy");
  const auto end = array_ends.upper_bound(uintptr_t(source));
  machine().require(end == array_ends.end() || uintptr_t(source) + read <= *end,
                    "a copy reads past the end of an array");
  // On a GPU it may land at any moment until its wait, so nothing there can be trusted meanwhile.
  std::memset(shared, kPoison, bytes);
  self().copies.back().push_back({shared, source, bytes, read});
}

void commit_copies() { self().copies.emplace_back(); }

void land_copies(size_t pending) {
  for (auto& groups = self().copies; groups.size() > pending + 1; groups.pop_front()) {
    for (const Copy& copy : groups.front()) {
      std::memset(copy.to, 0, copy.bytes);
      std::memcpy(copy.to, copy.from, copy.read);
    }
  }
}

}  // namespace capsroute::emulator
