"""A training step as one CUDA graph, which the host launches with a single call."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..ops import methods

Call = Callable[[], Tensor]


class CudaRecorder:
    """Captures a call on a stream of its own, as CUDA requires."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        usual = torch.cuda.current_stream(self.stream.device)
        self.stream.wait_stream(usual)
        with torch.cuda.stream(self.stream):
            yield
        usual.wait_stream(self.stream)

    def rehearse(self, call: Call) -> Tensor:
        """Really run `call`, so that libraries set up what they keep for the stream."""
        with self._on_own_stream():
            return call()

    def record(self, call: Call) -> Call:
        """A replay of `call`. Recording runs none of its work, and a failure changes nothing."""
        index, pool = self.stream.device.index, torch.cuda.graph_pool_handle()
        generator = torch.cuda.default_generators[index]
        graph, random_state = torch.cuda.CUDAGraph(), generator.clone_state()
        # Collecting an older graph during the capture would end it.
        gc.collect()
        try:
            # The outer context restores the stream even if ending the capture raises.
            with self._on_own_stream(), torch.cuda.graph(graph, pool, self.stream):
                result = call()
        except Exception:
            # A capture that ends badly leaves the generator, and the allocator, inside it.
            generator.graphsafe_set_state(random_state)
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(index, pool)
            raise

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


class CapturedStep:
    """`step(*tensors)` for tensors of fixed shapes. It is recorded once, and from then on replayed.

    All that differs from call to call must be in tensors, since numbers are recorded as constants.
    The result is overwritten by the next call. `reset` clears what an unfinished step has left.
    """

    # Ordinary steps come first, to make the optimizer's state and to settle races and compilation.
    REHEARSALS = 3

    def __init__(
        self, step: Callable[..., Tensor], reset: Callable[[], None], recorder: CudaRecorder
    ) -> None:
        self.step, self.reset, self.recorder = step, reset, recorder
        self.rehearsals = 0
        self.buffers: list[Tensor] = []
        self.replay: Call | None = None

    def __call__(self, *tensors: Tensor) -> Tensor:
        self.buffers = self.buffers or [torch.empty_like(x) for x in tensors]
        for buffer, x in zip(self.buffers, tensors, strict=True):
            buffer.copy_(x)
        if self.rehearsals < self.REHEARSALS:
            self.rehearsals += 1
            return self.recorder.rehearse(self._on_buffers)
        self.replay = self.replay or self._recorded()
        return self.replay()

    def is_recorded(self) -> bool:
        return self.replay not in (None, self._on_buffers)

    def _on_buffers(self) -> Tensor:
        with methods.for_a_graph():
            return self.step(*self.buffers)

    def _recorded(self) -> Call:
        try:
            return self.recorder.record(self._on_buffers)
        except Exception as error:
            self.reset()
            cause = str(error.__context__ or error).partition("\n")[0]
            warnings.warn(
                f"training goes on without a CUDA graph, since its capture failed: {cause}",
                stacklevel=2,
            )
            return self._on_buffers


def recorder_for(device: torch.device) -> CudaRecorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None
