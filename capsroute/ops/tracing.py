"""How the operations meet PyTorch's tracers and transforms. The private names used are all here."""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch.autograd import forward_ad
from torch.fx import Proxy
from torch.utils import _pytree
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack


def constant_under_compile[Function: Callable[..., Any]](function: Function) -> Function:
    """Have torch.compile call `function` and keep its result: it cannot trace pybind11 or warn.

    This is `torch.compiler.assume_constant_result`, without its second of importing dynamo.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_under_compile
def _is_exporting() -> bool:
    # Where dynamo traces this call, torch 2.11 says yes under torch.compile as well.
    return torch.compiler.is_exporting()


def _is_counting_flops() -> bool:
    if torch.compiler.is_compiling() or not torch._C._len_torch_dispatch_stack():
        return False
    # By name, since importing that module would also import Triton.
    modules = (type(mode).__module__ for mode in _get_current_dispatch_mode_stack())
    return "torch.utils.flop_counter" in modules


def needs_plain_torch() -> bool:
    """Whether torch.func, forward-mode AD, jit.trace, export or a FLOP counter is watching.

    None of them can see inside a kernel.
    """
    return bool(
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.jit.is_tracing()
        or _is_exporting()
        or _is_counting_flops()
    )


def has_fixed_sizes(*arguments: Any) -> bool:
    """Whether the sizes of the tensors among them are numbers, and not a tracer's symbols."""
    sizes = [n for x in arguments if isinstance(x, torch.Tensor) for n in (*x.shape, *x.stride())]
    if not torch.compiler.is_compiling():
        return all(type(size) is int for size in sizes)
    # Imported late, since it takes a second. Dynamo shows a symbol as an int.
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return all(has_static_value(x) for x in (*sizes, *arguments) if isinstance(x, int))


def fx_leaf[Function: Callable[..., Any]](function: Function) -> Function:
    """Have torch.fx record a call of `function` as one node, so that it may look at shapes.

    Unlike `torch.fx.wrap`, this works under whatever name the caller has imported.
    """

    @functools.wraps(function)
    def leaf(*arguments: Any, **keywords: Any) -> Any:
        for x in (*arguments, *keywords.values()):
            if isinstance(x, Proxy):
                return x.tracer.create_proxy("call_function", leaf, arguments, keywords)
        return function(*arguments, **keywords)

    # torch.compile keeps one small cache for each code object.
    own: Any = leaf
    own.__code__ = own.__code__.replace(co_name=function.__name__)
    return cast(Function, own)


def _item(index: int) -> property:
    return property(lambda self: self[index])


def exportable[Record: tuple[Any, ...]](record: type[Record]) -> Callable[..., Record]:
    """A constructor of the named tuple `record`, for a model to return.

    A saved export can hold a named tuple only where its class is installed. So an export gets a
    stand-in with the same attributes, which is saved as a plain tuple.
    """
    fields = enumerate(cast(Any, record)._fields)
    attributes = {name: _item(index) for index, name in fields}
    stand_in = type(record.__name__, (tuple,), attributes)
    plain = _pytree.SUPPORTED_NODES[tuple]
    _pytree.register_pytree_node(
        stand_in,
        plain.flatten_fn,
        lambda values, _: stand_in(values),
        flatten_with_keys_fn=plain.flatten_with_keys_fn,
    )
    _pytree.SUPPORTED_SERIALIZED_TYPES[stand_in] = _pytree.SUPPORTED_SERIALIZED_TYPES[tuple]
    return lambda *values: stand_in(values) if _is_exporting() else record(*values)
