"""How the operations meet PyTorch's tracers and transforms. The private names used are all here."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.autograd import forward_ad
from torch.fx import Proxy
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

_Function = TypeVar("_Function", bound=Callable[..., Any])


def is_exporting() -> bool:
    # Not torch.compiler.is_exporting(), which on torch 2.11 is true under torch.compile as well.
    return bool(torch.compiler._is_exporting_flag)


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
        or is_exporting()
        or _is_counting_flops()
    )


def constant_under_compile(function: _Function) -> _Function:
    """Have torch.compile call `function` and keep its result: it cannot trace pybind11 or warn.

    This is `torch.compiler.assume_constant_result`, without its second of importing dynamo.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def fx_leaf(function: _Function) -> _Function:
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
    return cast(_Function, own)
