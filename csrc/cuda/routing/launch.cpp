#include "launch.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <tuple>

#include "cuda/device/errors.h"
#include "kernels.h"

namespace capsroute::cuda {
namespace {

const void* any_kernel() {
  return kernel_for(Dtype::kFloat32, Pass::kForward, {Form::kNarrow, false, 4});
}

struct Configuration {
  cudaLaunchAttribute attribute{};
  cudaLaunchConfig_t config{};

  Configuration(const Plan& plan, cudaStream_t stream) {
    config.gridDim = dim3(plan.teams * plan.blocks);
    config.blockDim = dim3(plan.threads);
    config.dynamicSmemBytes = plan.shared_bytes;
    config.stream = stream;
    config.attrs = &attribute;
    config.numAttrs = plan.team != Team::kBlock;
    if (plan.team == Team::kCluster) {
      attribute.id = cudaLaunchAttributeClusterDimension;
      attribute.val.clusterDim = {unsigned(plan.blocks), 1, 1};
    } else {
      attribute.id = cudaLaunchAttributeCooperative;
      attribute.val.cooperative = 1;
    }
  }
  Configuration(const Configuration&) = delete;
};

// What the driver has said about one device.
class Device {
 public:
  explicit Device(int index) {
    const auto attribute = [&](cudaDeviceAttr name) {
      int value;
      check(cudaDeviceGetAttribute(&value, name, index), "reading the device's limits");
      return value;
    };
    cudaFuncAttributes kernel;
    check(cudaFuncGetAttributes(&kernel, any_kernel()), "loading the kernel");
    limits_.sms = attribute(cudaDevAttrMultiProcessorCount);
    limits_.shared_per_block = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    limits_.shared_per_sm = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    limits_.shared_reserved = attribute(cudaDevAttrReservedSharedMemoryPerBlock);
    // A new GPU may be running PTX that was built for an old one, with no cluster code in it.
    limits_.clusters = attribute(cudaDevAttrClusterLaunch) && kernel.ptxVersion >= 90;
    limits_.cooperative = attribute(cudaDevAttrCooperativeLaunch);
  }

  // A search takes longer than a small call's kernel, so its result is kept.
  Plan plan(const Request& request, const Forced& forced) {
    const Call call{request.key(), forced.key()};
    if (const auto known = plans_.find(call); known != plans_.end()) return known->second;
    if (plans_.size() == kMostPlans) plans_.clear();
    return plans_[call] = search(request, forced);
  }

 private:
  using Call = std::tuple<decltype(std::declval<Request>().key()), decltype(Forced().key())>;
  using Launch = std::tuple<const void*, int, int, int>;
  static constexpr size_t kMostPlans = 4096;

  Plan search(const Request& request, const Forced& forced) {
    Limits usable = limits_;
    while (true) {
      Plan plan = make_plan(request, usable, forced);
      const int at_once = teams_at_once(kernel_for(request.dtype, request.pass, plan.kernel), plan);
      if (plan.team == Team::kCluster && at_once == 0) {
        usable.clusters = false;
      } else if (plan.team == Team::kGrid && at_once == 0) {
        usable.cooperative = false;
      } else {
        plan.teams = std::clamp(at_once, 1, plan.teams);
        return plan;
      }
    }
  }

  int teams_at_once(const void* kernel, const Plan& plan) {
    const bool cluster = plan.team == Team::kCluster;
    const Launch key{kernel, plan.threads, plan.shared_bytes, cluster ? plan.blocks : 0};
    auto known = at_once_.find(key);
    if (known == at_once_.end()) known = at_once_.emplace(key, ask(kernel, plan)).first;
    return cluster ? known->second : known->second * limits_.sms / plan.blocks;
  }

  // Clusters on the device, or else blocks on an SM.
  int ask(const void* kernel, const Plan& plan) const {
    // Always to the maximum, so that no call lowers it under another.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               limits_.shared_per_block),
          "raising the shared-memory limit");
    const Configuration configuration(plan, nullptr);
    int count = 0;
    const cudaError_t error =
        plan.team == Team::kCluster
            ? cudaOccupancyMaxActiveClusters(&count, kernel, &configuration.config)
            : cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, kernel, plan.threads,
                                                            plan.shared_bytes);
    if (error == cudaErrorInvalidClusterSize) {
      cudaGetLastError();  // a small GPU or a slice of one
      return 0;
    }
    check(error, "asking for the occupancy");
    return count;
  }

  Limits limits_;
  std::map<Launch, int> at_once_;
  std::map<Call, Plan> plans_;
};

}  // namespace

bool has_kernels() {
  cudaFuncAttributes unused;
  if (cudaFuncGetAttributes(&unused, any_kernel()) == cudaSuccess) return true;
  const cudaError_t error = cudaGetLastError();
  if (error != cudaErrorNoKernelImageForDevice && error != cudaErrorInvalidDeviceFunction &&
      error != cudaErrorUnsupportedPtxVersion && error != cudaErrorJitCompilationDisabled &&
      error != cudaErrorJitCompilerNotFound) {
    check(error, "loading the kernel");
  }
  return false;
}

Plan plan_for_device(const Request& request, const Forced& forced) {
  static std::mutex mutex;
  static std::map<int, Device> devices;
  int index;
  check(cudaGetDevice(&index), "finding the device");
  const std::lock_guard<std::mutex> lock(mutex);
  return devices.try_emplace(index, index).first->second.plan(request, forced);
}

void launch(const Job& job, cudaStream_t stream) {
  const void* const kernel = kernel_for(job.problem.dtype, job.problem.pass, job.plan.kernel);
  void* arguments[] = {const_cast<Job*>(&job)};
  const Configuration configuration(job.plan, stream);
  check(cudaLaunchKernelExC(&configuration.config, kernel, arguments),
        "launching the routing kernel");
}

}  // namespace capsroute::cuda
