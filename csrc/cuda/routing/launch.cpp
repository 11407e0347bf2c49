#include "launch.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <tuple>

#include "cuda/device/errors.h"
#include "kernels.h"

namespace capsroute::cuda {
namespace {

const void* any_kernel() { return kernel_for(Dtype::kFloat32, Pass::kForward, Form::kNarrow); }

const void* kernel_of(const Problem& problem, const Plan& plan) {
  return kernel_for(problem.dtype, problem.pass, plan.form);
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
  Limits limits;

  explicit Device(int index) {
    const auto attribute = [&](cudaDeviceAttr name) {
      int value;
      check(cudaDeviceGetAttribute(&value, name, index), "reading the device's limits");
      return value;
    };
    cudaFuncAttributes kernel;
    check(cudaFuncGetAttributes(&kernel, any_kernel()), "loading the kernel");
    limits.sms = attribute(cudaDevAttrMultiProcessorCount);
    limits.shared_per_block = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    limits.shared_per_sm = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    limits.shared_reserved = attribute(cudaDevAttrReservedSharedMemoryPerBlock);
    // A new GPU may be running PTX that was built for an old one, with no cluster code in it.
    limits.clusters = attribute(cudaDevAttrClusterLaunch) && kernel.ptxVersion >= 90;
    limits.cooperative = attribute(cudaDevAttrCooperativeLaunch);
  }

  int teams_at_once(const void* kernel, const Plan& plan) {
    const bool cluster = plan.team == Team::kCluster;
    const Key key{kernel, plan.threads, plan.shared_bytes, cluster ? plan.blocks : 0};
    auto known = at_once_.find(key);
    if (known == at_once_.end()) known = at_once_.emplace(key, ask(kernel, plan)).first;
    return cluster ? known->second : known->second * limits.sms / plan.blocks;
  }

 private:
  using Key = std::tuple<const void*, int, int, int>;

  // Clusters on the device, or else blocks on an SM.
  int ask(const void* kernel, const Plan& plan) const {
    // Always to the maximum, so that no call lowers it under another.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               limits.shared_per_block),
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

  std::map<Key, int> at_once_;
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

Plan plan_for_device(const Problem& problem, const Forced& forced) {
  static std::mutex mutex;
  static std::map<int, Device> devices;
  int index;
  check(cudaGetDevice(&index), "finding the device");
  const std::lock_guard<std::mutex> lock(mutex);
  Device& device = devices.try_emplace(index, index).first->second;

  Limits limits = device.limits;
  while (true) {
    Plan plan = make_plan(problem, limits, forced);
    const int at_once = device.teams_at_once(kernel_of(problem, plan), plan);
    if (plan.team == Team::kCluster && at_once == 0) {
      limits.clusters = false;
    } else if (plan.team == Team::kGrid && at_once == 0) {
      limits.cooperative = false;
    } else {
      plan.teams = std::clamp(at_once, 1, plan.teams);
      return plan;
    }
  }
}

void launch(const Job& job, cudaStream_t stream) {
  void* arguments[] = {const_cast<Job*>(&job)};
  const Configuration configuration(job.plan, stream);
  check(cudaLaunchKernelExC(&configuration.config, kernel_of(job.problem, job.plan), arguments),
        "launching the routing kernel");
}

}  // namespace capsroute::cuda
