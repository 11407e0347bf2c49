"""Safetensors files with a header of ours, written as a stream and checked when read."""

import contextlib
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .. import files
from ..errors import UserError

_DTYPES = {torch.float32: "F32", torch.int64: "I64"}


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        SafetensorError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RuntimeError,
    ) as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise UserError(f"{path} is damaged, or is not a capsroute run's ({cause})") from None


def _content(x: Tensor) -> memoryview:
    """No copy, unless the tensor is on a GPU or has gaps."""
    return x.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def _checksum(tensors: dict[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(_content(tensors[name]), checksum)
    return checksum


def write(path: Path, tensors: dict[str, Tensor], fields: dict[str, Any]) -> None:
    """The library's own writers may hold a copy of all the tensors, and do not sync."""
    # The widest first, so that each tensor is aligned.
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))
    ours = json.dumps(fields | {"checksum": _checksum(tensors)}, indent=1)
    header: dict[str, Any] = {"__metadata__": {"capsroute": ours}}
    end = 0
    for name in names:
        x, start = tensors[name], end
        end += x.nbytes
        header[name] = {"dtype": _DTYPES[x.dtype], "shape": x.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    def pieces() -> Iterator[bytes | memoryview]:
        yield len(text).to_bytes(8, "little") + text
        yield from (_content(tensors[name]) for name in names)

    files.write_whole(path, pieces())


def _ends_in_zeros(name: str, x: Tensor) -> bool:
    """What a crash leaves. No trained matrix does so, nor does a count of steps."""
    never_zero = name.startswith("step/") or (x.dim() > 1 and not name.startswith("exp_avg"))
    return never_zero and not x.flatten()[-16:].any()


def read(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    with reading(path), safe_open(path, "pt") as file:
        fields, names = json.loads(file.metadata()["capsroute"]), file.keys()
        tensors = {name: file.get_tensor(name) for name in names}
        # Format 1 has no checksum.
        if fields["format"] == 1 and any(_ends_in_zeros(*item) for item in tensors.items()):
            raise ValueError("part of it is zeros")
        if "checksum" in fields and fields["checksum"] != _checksum(tensors):
            raise ValueError("its tensors have the wrong checksum")
        return tensors, fields
