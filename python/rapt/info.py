"""`python -m rapt.info` prints the build, its devices and their backends."""

from itertools import count
from pathlib import Path

from . import __version__, _binding


def _main() -> None:
    print(f"rapt {__version__}, in {Path(__file__).parent}")
    print(f"cpu: {_binding.describe_device(0, 0)}")
    for index in count():
        try:
            print(f"cuda:{index}: {_binding.describe_device(1, index)}")
        except RuntimeError as error:
            if index == 0:
                print(f"cuda: {error}")
            return


if __name__ == "__main__":
    _main()
