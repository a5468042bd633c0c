"""Compiles one of the library's own kernels with a score function, by NVRTC, and caches it."""

import ctypes
import hashlib
import os
import sys
import tempfile
import zipfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from .source import Source

# NVRTC has no C library, though it knows the functions.
_STANDARD_HEADERS = {
    "assert.h": "",
    "stdalign.h": "",
    "stdbool.h": "",
    "string.h": "",
    "stddef.h": "#pragma once\n#define NULL 0\n",
    "math.h": """#pragma once
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
""",
    "stdint.h": """#pragma once
typedef signed char int8_t; typedef unsigned char uint8_t;
typedef short int16_t; typedef unsigned short uint16_t;
typedef int int32_t; typedef unsigned uint32_t;
typedef long int64_t, intptr_t; typedef unsigned long uint64_t, uintptr_t;
#define INT32_MAX 0x7fffffff
#define INT32_MIN (-INT32_MAX - 1)
#define UINT32_MAX 0xffffffffU
#define INT64_MAX 0x7fffffffffffffffL
#define INT64_MIN (-INT64_MAX - 1)
#define UINT64_MAX 0xffffffffffffffffUL
#define INT64_C(x) x##L
#define UINT32_C(x) x##U
#define UINT64_C(x) x##UL
""",
}
_DIGEST_BYTES = 32


@cache
def _library_files() -> dict[str, str]:
    """The build packs them, with a line for each kernel: its name, its file and its defines."""
    with zipfile.ZipFile(Path(__file__).parents[1] / "kernel_sources.zip") as archive:
        return {name: archive.read(name).decode() for name in sorted(archive.namelist())}


@cache
def _recipes() -> dict[str, list[str]]:
    lines = map(str.split, _library_files()["kernels.txt"].splitlines())
    return {name: recipe for name, *recipe in lines}


def kernel_text(kernel: str, source: Source, wrappers: str) -> str:
    """`wrappers` includes the PTX wrappers."""
    file, *defines = _recipes()[kernel]
    defines.append(f"HEADS_ARE_ROWS={int('decode' in file)}")
    own = "".join(f"#define {define.replace('=', ' ', 1)}\n" for define in defines)
    return f'{own}{source.defines}{wrappers}\n#include "{file}"\n{source.function}'


@cache
def _nvrtc() -> ctypes.CDLL:
    """The one that PyTorch has loaded, or else the one that was installed with it."""
    name = f"libnvrtc.so.{(torch.version.cuda or '13').partition('.')[0]}"
    installed = (file for folder in sys.path for file in Path(folder).glob(f"nvidia/*/lib/{name}"))
    for place in (name, *installed):
        with suppress(OSError):
            return ctypes.CDLL(str(place))
    raise RuntimeError(f"score_mod needs {name}, which PyTorch's build for CUDA installs")


def _read(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(_nvrtc(), f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    result = ctypes.create_string_buffer(size.value)
    getattr(_nvrtc(), f"nvrtcGet{what}")(program, result)
    return result.raw


def _strings(values: Any) -> Any:
    return (ctypes.c_char_p * len(values))(*(value.encode() for value in values))


def _compile(text: str, options: list[str]) -> bytes:
    nvrtc, program, files = _nvrtc(), ctypes.c_void_p(), _library_files() | _STANDARD_HEADERS
    headers = len(files), _strings(files.values()), _strings(files)
    status = nvrtc.nvrtcCreateProgram(ctypes.byref(program), text.encode(), b"score.cu", *headers)
    try:
        if status or (
            status := nvrtc.nvrtcCompileProgram(program, len(options), _strings(options))
        ):
            log = _read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise RuntimeError(f"NVRTC fails on score_mod's kernel, with status {status}:\n{log}")
        return _read(program, "CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _cache_folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return Path(os.environ.get("RAPT_CACHE_DIR") or shared / "rapt" / "kernels")


def _load(file: Path) -> bytes | None:
    """A file starts with the digest of the rest, so that a damaged one is compiled again."""
    with suppress(OSError):
        stored = file.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    return None


def _store(file: Path, image: bytes) -> None:
    """By renaming, so other processes see all of it or nothing. The folder may be read-only."""
    with suppress(OSError):
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            draft = Path(folder, file.name)
            draft.write_bytes(hashlib.sha256(image).digest() + image)
            draft.replace(file)


def image_of(kernel: str, source: Source, architecture: int) -> bytes:
    """`architecture` is 90 for sm_90."""
    family = "sm90" if architecture == 90 else "common"
    wrappers = f'#include "cuda/{family}/ptx.h"\n#include "cuda/common/generated_ptx.h"'
    text = kernel_text(kernel, source, wrappers)
    target = f"sm_{architecture}{'a' if architecture == 90 else ''}"
    options = [f"--gpu-architecture={target}", "--std=c++17", "-default-device", "-w"]
    everything = repr((text, options, torch.version.cuda, _library_files(), _STANDARD_HEADERS))
    file = _cache_folder() / f"{kernel}-{hashlib.sha256(everything.encode()).hexdigest()[:32]}"
    if (image := _load(file)) is None:
        _store(file, image := _compile(text, options))
    return image
