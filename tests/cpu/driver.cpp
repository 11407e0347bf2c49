// Runs every build of the CPU kernels without torch. Each array is allocated
// at its exact size, each result must agree with the baseline's, and threads must change no bit but
// in the gradient of the layer's weight.
#include <atomic>
#include <cstdio>
#include <random>
#include <thread>

#include "cpu/instruction_sets.h"

// AVX-512's 16 lanes, on the instructions of any processor.
#define CAPSROUTE_SET wide
#define CAPSROUTE_VECTOR_BYTES 64
#include "cpu/kernels.h"

using namespace capsroute;

namespace {

using Results = std::vector<std::vector<double>>;

constexpr size_t kGradWeight = 7;  // its place in the results of `route`

std::atomic<int> launches = 0;

void launch(int tasks, Threads::Task task, const void* context) {
  ++launches;
  std::vector<std::thread> threads;
  for (int index = 0; index < tasks; ++index) threads.emplace_back(task, context, index);
  for (std::thread& thread : threads) thread.join();
}

template <typename T>
std::vector<T> random_array(int64_t size, std::mt19937& random) {
  std::uniform_real_distribution<wide::RealOf<T>> uniform(-0.5, 0.5);
  std::vector<T> array(size);
  for (T& x : array) {
    const auto number = uniform(random);
    wide::convert<1>(&x, &number);
  }
  return array;
}

template <typename T>
std::vector<double> widened(const std::vector<T>& array) {
  std::vector<double> numbers;
  for (const T& x : array) {
    wide::RealOf<T> number;
    wide::convert<1>(&number, &x);
    numbers.push_back(number);
  }
  return numbers;
}

// Forward and backward, on inputs, options and a layout that follow from the seed. With an
// input size E they are the layer's.
template <typename T>
Results route(Problem p, int64_t E, int seed, const Kernels& kernels, int threads) {
  using Real = wide::RealOf<T>;
  std::mt19937 random(seed);
  const auto coin = [&] { return random() % 2 == 0; };
  const auto maybe = [&](auto& array) -> void* { return coin() ? array.data() : nullptr; };
  const int64_t B = p.B, I = p.I, J = p.J, D = p.D;
  p.r = 1 + random() % 3, p.over_inputs = coin(), p.leaky = coin(), p.detach = coin();
  p.agreement = Agreement(random() % 3), p.scale = coin() ? 1 : 0.7;
  p.accumulate = coin(), p.squash = coin();

  p.grad_votes = coin() ? Strided<3>{nullptr, {I * J * D, J * D, D}}
                        : Strided<3>{nullptr, {I * D, D, B * I * D}};
  const bool shared = random() % 4 == 0;
  p.votes = shared ? Strided<3>{nullptr, {I * D, D, 0}} : p.grad_votes;
  const bool samples_in_lanes = coin();
  if (samples_in_lanes && !shared && coin()) {
    p.votes = p.grad_votes = {nullptr, {1, J * D * B, D * B}};
    p.vote_step = p.grad_vote_step = B;
  }
  auto votes = random_array<T>(1 + B * I * (shared ? 1 : J) * D, random);
  auto bias = random_array<Real>(J * D, random), logits = random_array<Real>(B * I * J, random);
  auto grad_v = random_array<T>(B * J * D, random), grad_c = random_array<T>(B * I * J, random);
  auto query = random_array<Real>(B * J * D, random);
  std::vector<uint8_t> mask(B * I);
  for (uint8_t& present : mask) present = random() % 4 != 0;
  p.votes.data = votes.data() + 1;  // aligned to no vector
  p.bias = {maybe(bias), {D, 1}};
  p.logits = {maybe(logits), {I * J, J, 1}};
  p.mask = {maybe(mask), {I, 1}};
  p.query = {maybe(query), {J * D, D, 1}};
  p.grad_outputs = {grad_v.data(), {J * D, D, 1}};
  p.grad_couplings = {maybe(grad_c), {I * J, J, 1}};

  std::vector<T> v(B * J * D), c(B * I * J), grad_votes(B * I * J * D);
  std::vector<Real> sums(B * p.r * J * D), grad_bias(B * J * D), grad_logits(B * I * J),
      grad_query(B * J * D);
  p.outputs = v.data(), p.sums = sums.data(), p.grad_votes.data = grad_votes.data();
  p.couplings = maybe(c), p.grad_bias = maybe(grad_bias), p.grad_logits = maybe(grad_logits);
  p.grad_query = p.query.data ? maybe(grad_query) : nullptr;

  const int64_t matrices = shared ? 1 : I;
  auto x = random_array<T>(B * I * E, random),
       weight = random_array<T>(matrices * J * D * E, random);
  std::vector<T> grad_x(x.size()), grad_weight(weight.size());
  Factors layer{p, E, matrices == 1, x.data(), weight.data()};
  void *const to_x = maybe(grad_x), *const to_weight = maybe(grad_weight);

  const auto solve =
      samples_in_lanes ? kernels.route_samples_in_lanes : kernels.route_inputs_in_lanes;
  for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
    p.pass = layer.routing.pass = pass;
    if (pass == Pass::kBackward) layer.grad_x = to_x, layer.grad_weight = to_weight;
    if (E == 0) solve(p, Threads{threads, launch});
    if (E > 0) kernels.solve_layer(layer, Threads{threads, launch});
  }
  return {widened(v),           widened(c),          widened(grad_votes), widened(grad_bias),
          widened(grad_logits), widened(grad_query), widened(grad_x),     widened(grad_weight)};
}

// Forward and backward on a channels-first map, with 2 × B × 3 positions.
template <typename T>
Results route_map(Problem p, int seed, const Kernels& kernels, int threads) {
  using Real = wide::RealOf<T>;
  std::mt19937 random(seed);
  const int64_t plane = 3 * p.B, size = p.J * p.D;
  const auto array = [&](std::vector<T>& numbers, int64_t inputs) -> MapProblem::Array {
    return {{numbers.data(), {size * plane, p.D * plane, plane}}, {inputs * size * plane, 3, 1, 0}};
  };
  p.B = 2 * plane, p.r = 1 + random() % 3, p.agreement = Agreement(random() % 3);
  auto votes = random_array<T>(p.B * p.I * size, random),
       grad_v = random_array<T>(p.B * size, random);
  std::vector<T> v(grad_v.size()), grad_votes(votes.size());
  std::vector<Real> sums(p.r * v.size()), grad_bias(v.size());
  p.outputs = v.data(), p.sums = sums.data(), p.grad_bias = grad_bias.data();
  MapProblem map{
      p, {2, plane / 3, 3, 1}, array(votes, p.I), array(grad_v, 1), array(grad_votes, p.I)};
  for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
    map.routing.pass = pass;
    kernels.route_map(map, Threads{threads, launch});
  }
  return {widened(v), widened(grad_votes), widened(grad_bias)};
}

// Squash both ways on [B, I, D], stored with D last or first. One vector is zero.
template <typename T>
Results squash(const Problem& p, int seed, const Kernels& kernels, int threads) {
  std::mt19937 random(seed);
  const int64_t B = p.B * p.J, I = p.I, D = p.D;
  auto s = random_array<T>(B * I * D, random), grad = random_array<T>(B * I * D, random);
  std::vector<T> v(s.size()), grad_s(s.size());
  const auto array = [&](std::vector<T>& numbers, int bit) -> Squashing::Array {
    if (seed >> bit & 1) return {numbers.data(), {0, 0, I * D, D, 1}};
    return {numbers.data(), {0, 0, I, 1, B * I}};
  };
  Squashing call{p.dtype, {1, 1, B, I}, D, array(s, 0), {}, array(v, 1)};
  for (int64_t d = 0; d < D; ++d) s[d * call.s.stride[Squashing::kOuter]] = T{};
  kernels.squash(call, Threads{threads, launch});
  call.grad = array(grad, 1), call.result = array(grad_s, 0);
  kernels.squash(call, Threads{threads, launch});
  return {widened(v), widened(grad_s)};
}

// The convolutions' steps: a product of M × K by K × N, and a transform each way of M maps of N
// channels, whose layout follows from the seed.
Results convolve(int64_t M, int64_t N, int64_t K, int seed, const Kernels& kernels, int count) {
  std::mt19937 random(seed);
  const Threads threads{count, launch};
  const int64_t G = 3;
  auto a = random_array<float>(G * M * K, random), b = random_array<float>(G * K * N, random),
       out = random_array<float>(G * M * N, random);
  kernels.multiply_batch({{a.data(), {G, M, K}, {M * K, 1, M}},
                          {b.data(), {G, K, N}, {K * N, N, 1}},
                          {out.data(), {G, M, N}, {M * N, N, 1}},
                          seed % 2 == 0},
                         threads);

  const int64_t h = 1 + random() % kLongestSide, w = 1 + random() % kLongestSide;
  const int64_t pairs = (h + 1) / 2, per_pair = 3 * (w + w % 2), F = pairs * per_pair - 2;
  auto maps = random_array<float>(M * N * h * w, random),
       down = random_array<float>(2 * pairs * h, random),
       across = random_array<float>(F * 2 * w, random);
  std::vector<float> spectra(F * M * N);
  Transform t{{maps.data(), {M, N, h, w}, {N * h * w, h * w, w, 1}},
              {spectra.data(), {F, M, N}, {M * N, N, 1}},
              {down.data(), {2 * pairs, h}, {h, 1}},
              {across.data(), {F, 2 * w}, {2 * w, 1}},
              per_pair,
              false};
  if (seed % 3 == 0) t.maps = {maps.data(), {M, N, h, w}, {N * h * w, 1, w * N, N}};
  kernels.transform(t, threads);
  t.back = true;
  kernels.transform(t, threads);
  return {widened(out), widened(spectra), widened(maps)};
}

bool agree(const std::vector<double>& x, const std::vector<double>& y, double tolerance) {
  double error = 0, size = 0;
  for (size_t k = 0; k < x.size(); ++k) error += (x[k] - y[k]) * (x[k] - y[k]), size += y[k] * y[k];
  return std::sqrt(error) <= tolerance * std::sqrt(size);
}

// How many builds get `run(kernels, threads)` wrong.
template <typename Run>
int count_wrong_builds(int seed, double tolerance, Run run) {
  std::vector<InstructionSet> sets = instruction_sets();
  sets.push_back({"wide", wide::kKernels});
  const Results expected = run(sets[0].kernels, 1);
  int faults = 0;
  for (const InstructionSet& set : sets) {
    const Results results = run(set.kernels, 1);
    Results threaded = run(set.kernels, 3);
    bool right = true;
    if (threaded.size() > kGradWeight) {
      right = agree(threaded[kGradWeight], results[kGradWeight], tolerance);
      threaded[kGradWeight] = results[kGradWeight];
    }
    right &= threaded == results;
    for (size_t k = 0; k < results.size(); ++k) right &= agree(results[k], expected[k], tolerance);
    if (!right) std::printf("%s is wrong with seed %d\n", set.name, seed), ++faults;
  }
  return faults;
}

int count_convolution_faults() {
  int faults = 0;
  for (int seed = 0; seed < 12; ++seed) {
    faults += count_wrong_builds(seed, 1e-5, [&](const Kernels& kernels, int threads) {
      return convolve(1 + seed, kRowMultiple * (1 + seed % 5), 1 + 7 * seed, seed, kernels,
                      threads);
    });
  }
  return faults;
}

template <typename T>
int count_faults(Dtype dtype, double tolerance) {
  // Ragged and whole tiles, blocks and vectors. Threads divide the last three, by samples, by
  // inputs and by groups of samples.
  constexpr int64_t kShapes[][4] = {{1, 1, 1, 1},    {2, 3, 2, 3},    {19, 5, 2, 4},
                                    {3, 17, 3, 8},   {2, 40, 5, 5},   {2, 64, 2, 16},
                                    {2, 71, 3, 2},   {1, 130, 4, 21}, {2, 9, 2, 67},
                                    {7, 70, 10, 32}, {1, 700, 17, 9}, {70, 13, 5, 12}};
  constexpr int64_t kInputSizes[] = {8, 1, 4, 19, 7, 16, 2};
  int faults = 0, seed = 1000 * static_cast<int>(dtype);
  for (const auto& [B, I, J, D] : kShapes) {
    Problem p{};
    p.dtype = dtype, p.B = B, p.I = I, p.J = J, p.D = D;
    for (int round = 0; round < (B * I * J * D < 20000 ? 12 : 4); ++round, ++seed) {
      const int64_t E = sizeof(T) > 2 && round % 2 ? kInputSizes[seed / 2 % 7] : 0;
      faults += count_wrong_builds(seed, tolerance, [&](const Kernels& kernels, int threads) {
        return route<T>(p, E, seed, kernels, threads);
      });
      faults += count_wrong_builds(seed, tolerance, [&](const Kernels& kernels, int threads) {
        return squash<T>(p, seed, kernels, threads);
      });
    }
    faults += count_wrong_builds(seed, tolerance, [&](const Kernels& kernels, int threads) {
      return route_map<T>(p, seed, kernels, threads);
    });
  }
  return faults;
}

}  // namespace

int main() {
  const int faults = count_convolution_faults() + count_faults<float>(Dtype::kFloat32, 1e-5) +
                     count_faults<double>(Dtype::kFloat64, 1e-13) +
                     count_faults<wide::Bfloat16>(Dtype::kBfloat16, 0x1p-7) +
                     count_faults<wide::Float16>(Dtype::kFloat16, 0x1p-10);
  std::printf("%d faults, threads %s\n", faults, launches > 0 ? "used" : "unused");
  return faults != 0;
}
