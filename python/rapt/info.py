"""`python -m rapt.info` prints the build, its devices, and the flags for a C program."""

import shlex
from argparse import ArgumentParser
from itertools import count
from pathlib import Path

from . import __version__, _binding


def _c_flags() -> dict[str, str]:
    """The binding holds the whole C library, and loads without Python."""
    library = Path(_binding.__file__)
    folder = library.parent
    headers = folder / "include" if (folder / "include").exists() else folder.parents[1] / "include"
    return {
        "cflags": shlex.quote(f"-I{headers}"),
        "libs": shlex.join([f"-L{folder}", f"-l:{library.name}", f"-Wl,-rpath,{folder}"]),
    }


def _print_devices() -> None:
    print(f"cpu: {_binding.describe_device(0, 0)}")
    for index in count():
        try:
            print(f"cuda:{index}: {_binding.describe_device(1, index)}")
        except RuntimeError as error:
            if index == 0:
                print(f"cuda: {error}")
            return


def _main() -> None:
    parser = ArgumentParser("python -m rapt.info")
    parser.add_argument("--cflags", action="store_true", help="print only the C compiler's flags")
    parser.add_argument("--libs", action="store_true", help="print only the linker's flags")
    asked, flags = vars(parser.parse_args()), _c_flags()
    if any(asked.values()):
        print(*(flags[name] for name in flags if asked[name]))
        return
    print(f"rapt {__version__}, in {Path(__file__).parent}")
    _print_devices()
    print("C flags:", *flags.values())


if __name__ == "__main__":
    _main()
