"""The one protocol between an operation's kernels and autograd."""

from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

import torch
from torch import Tensor

from .backend import BACKENDS, COMPOSITES, LIBRARY, define, kind_of
from .tracing import needs_plain_torch

Tensors = Sequence[Tensor]

_SCHEMA_TYPES = {
    int: "int",
    float: "float",
    int | None: "SymInt?",
    list[int]: "int[]",
    bool: "bool",
    Tensor | None: "Tensor?",
}
_OPERATIONS: dict[str, "Operation"] = {}


class Operation:
    """Defines the operators `capsroute::NAME` and `capsroute::NAME_backward`, and joins them.

        NAME(*options, *operands, keep) -> (*results, *kept)
        NAME_backward(*options, *operands, *kept, *results' gradients, *wanted) -> gradients

    `record` is the NamedTuple of the options, with its optional tensors last. `kept` names what
    backward needs of forward, beside the arguments. There is a `wanted` flag and a gradient for
    each name in `differentiable`. A result that is not wanted may come back empty, and the
    gradient of a tensor that the batch shares may come back for each sample.

    `plain(options, *operands)` gives the same results in plain PyTorch.
    """

    def __init__(
        self,
        name: str,
        record: Any,
        operands: tuple[str, ...],
        results: tuple[str, ...],
        kept: tuple[str, ...],
        differentiable: tuple[str, ...],
        plain: Callable[..., Tensors],
    ) -> None:
        self.name, self.backward_name = name, f"{name}_backward"
        self.record, self.plain = record, plain
        self.result_count, self.kept_count = len(results), len(kept)
        types = {field: _SCHEMA_TYPES[kind] for field, kind in get_type_hints(record).items()}
        self.option_count = len(types)
        self.scalar_count = sum(kind != "Tensor?" for kind in types.values())
        types |= dict.fromkeys(operands, "Tensor")
        self.places = tuple(map(list(types).index, differentiable))

        arguments = ", ".join(f"{kind} {argument}" for argument, kind in types.items())
        upstream = ", ".join(
            [*(f"Tensor {x}" for x in kept), *(f"Tensor? grad_{y}" for y in results)]
        )
        wanted = ", ".join(f"bool want_{argument}" for argument in differentiable)
        self.schemas = (
            f"{name}({arguments}, bool keep) -> ({', '.join(['Tensor'] * len(results + kept))})",
            f"{name}_backward({arguments}, {upstream}, {wanted})"
            f" -> ({', '.join(['Tensor'] * len(differentiable))})",
        )
        for schema in self.schemas:
            define(schema)
        _OPERATIONS[name] = self

    def flat(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function(options, ...)`, made to take the options one by one, as operators do."""
        count = self.option_count
        return lambda *arguments: function(self.record(*arguments[:count]), *arguments[count:])

    def implement(
        self, key: str, forward: Callable[..., Any], backward: Callable[..., Any]
    ) -> None:
        """Register Python functions for a dispatch key, or with "fake" for tensors without data."""
        for name, function in ((self.name, forward), (self.backward_name, backward)):
            if key == "fake":
                torch.library.register_fake(f"capsroute::{name}", self.flat(function), lib=LIBRARY)
            else:
                LIBRARY.impl(name, self.flat(function), key)
            if key == "CUDA":
                COMPOSITES[name] = self.flat(function)

    def fused(self, options: tuple[Any, ...], *operands: Tensor) -> Tensors:
        """The results from the operators, under autograd."""
        arguments = (*options, *operands)
        if torch.is_grad_enabled():
            for place in self.places:
                if arguments[place] is not None and arguments[place].requires_grad:
                    return _Fused.apply(self.name, *arguments)
        return _run(self.name, arguments, False)[: self.result_count]

    def plain_gradients(
        self, arguments: Sequence[Any], upstream: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """Backward through `plain`, for gradients that are to be differentiated or transformed."""
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases keep the arguments apart where one was computed from another.
            aliases = [x.view_as(x) if isinstance(x, Tensor) else x for x in arguments]
            results = self.flat(self.plain)(*aliases)
        used = [(y, g) for y, g in zip(results, upstream, strict=True) if g is not None]
        grads = iter(
            torch.autograd.grad(
                [y for y, _ in used],
                [aliases[place] for place, want in zip(self.places, wanted, strict=True) if want],
                [g for _, g in used],
                create_graph=create_graph,
                materialize_grads=True,
            )
        )
        return [next(grads) if want else None for want in wanted]


def _run(name: str, arguments: Sequence[Any], *more: Any) -> Any:
    """Call an operator of the backend that the last operand is on."""
    found = BACKENDS[kind_of(arguments[-1])].operators[name](*arguments, *more)
    return (found,) if isinstance(found, Tensor) else found


class _Fused(torch.autograd.Function):
    """Written with `ctx`, which costs a third of `setup_context` per call."""

    @staticmethod
    def forward(ctx: Any, name: str, *arguments: Any) -> tuple[Tensor, ...]:
        operation, found = _OPERATIONS[name], _run(name, arguments, True)
        count, results = operation.scalar_count, operation.result_count
        ctx.call = name, arguments[:count]
        ctx.save_for_backward(*arguments[count:], *found[results:])
        ctx.set_materialize_grads(False)
        return found[:results]

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        name, scalars = ctx.call
        operation, needed = _OPERATIONS[name], ctx.needs_input_grad
        saved, count = scalars + tuple(ctx.saved_tensors), len(needed) - 1
        arguments = saved[:count]
        grads: list[Tensor | None] = [None] * len(needed)
        upstream: list[Tensor | None] = []
        used = False
        for g in given:
            # torch.compile gives a gradient even to a result that came back empty.
            if g is None or not g.numel():
                upstream.append(None)
            else:
                upstream.append(g)
                used = True
        if not used:
            return tuple(grads)
        wanted = [needed[place + 1] for place in operation.places]
        if torch.is_grad_enabled() or needs_plain_torch():
            found: Any = operation.plain_gradients(arguments, upstream, wanted)
        else:
            found = _run(operation.backward_name, arguments, *saved[count:], *upstream, *wanted)
        for k, place in enumerate(operation.places):
            if wanted[k]:
                grad = found[k]
                grads[place + 1] = grad.sum(0) if grad.ndim > arguments[place].ndim else grad
        return tuple(grads)
