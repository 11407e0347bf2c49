"""Each CUDA kernel on its own, under the automatic launch plan and under each eligible team."""

from typing import Any

import torch

from capsroute.bench import contenders, timing
from capsroute.bench.workloads import Workload
from capsroute.ops.backend import backend_of
from capsroute.ops.options import Options


def measure(workload: Workload, device: torch.device) -> dict[str, Any]:
    backend: Any = backend_of(device)
    module, operators = backend.module, backend.operators
    tensors = workload.tensors(device)
    arguments = (*Options(), tensors["u_hat"])
    sums = operators["route"](*arguments, True)[2]
    upstream, wanted = (tensors["grad_v"], None), (True, False, False, False)
    kernels = {
        "forward": lambda: operators["route"](*arguments, False),
        "backward": lambda: operators["route_backward"](*arguments, sums, *upstream, *wanted),
    }

    def forced(team: str | None, kernel: timing.Call) -> timing.Call:
        return lambda: (module.force_plan(team=team), kernel())

    result = {}
    for which, kernel in kernels.items():
        plans, calls = {}, {}
        for team in (None, *module.TEAMS):
            name, call = team or "automatic", forced(team, kernel)
            try:
                call()
            except RuntimeError as error:
                if "not eligible" in str(error):
                    continue
                raise
            calls[name] = call
            plans[name] = module.plan(workload.shape, backward=which == "backward")
        figures = timing.take_turns(calls, device, contenders.ROUNDS[device.type])
        module.force_plan()
        result[which] = {name: {**figures[name], "plan": plans[name]} for name in calls}
    return result
