"""The precision of a training step: float32, or under `--amp` a half type."""

import torch
from torch import Tensor

from .ranks import Ranks


def has_bfloat16(device: torch.device) -> bool:
    """A GPU before capability 8 only emulates it, more slowly than it computes in float32."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


class Precision:
    """Autocast to `dtype`, if there is one. float16 has a narrow range, so its loss is scaled."""

    def __init__(self, device: torch.device, dtype: torch.dtype | None = None) -> None:
        self.device, self.dtype = device, dtype
        self.scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

    @classmethod
    def mixed(cls, ranks: Ranks) -> "Precision":
        """bfloat16 if every rank has it. Ranks average their gradients, so must scale alike."""
        lacking = ranks.sum(torch.tensor(int(not has_bfloat16(ranks.device)), device=ranks.device))
        return cls(ranks.device, torch.float16 if lacking else torch.bfloat16)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype is not None)

    def descend(self, loss: Tensor, optimizer: torch.optim.Optimizer) -> None:
        """Backward and a step, skipped if scaling overflowed. Fused Adam checks on the device."""
        self.scaler.scale(loss).backward()
        self.scaler.step(optimizer)
        self.scaler.update()

    def state(self) -> dict[str, Tensor]:
        """The loss scale and its schedule, or nothing where the loss is not scaled."""
        fields = self.scaler.state_dict().items()
        return {f"scaler/{name}": torch.tensor(value) for name, value in fields}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """A run may move between GPUs, so there may be no stored scale, or no use for one."""
        fields = self.scaler.state_dict()
        if fields and "scaler/scale" in tensors:
            self.scaler.load_state_dict({name: tensors[f"scaler/{name}"].item() for name in fields})
