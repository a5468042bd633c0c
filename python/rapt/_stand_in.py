"""Makes other libraries' imports resolve to rapt's adapters."""

import sys
from collections.abc import Iterator
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, cast

# For each package: its distribution, after which rapt's adapter is named, the version whose
# interface that follows, and the module that it stands for.
_PACKAGES = {
    "flash_attn": ("flash_attn", "2.8.3", "flash_attn"),
    "flash_attn_interface": ("flash_attn_3", "3.0.0", "flash_attn_interface"),
    "xformers": ("xformers", "0.0.36", "xformers.ops"),
}


def _distribution(name: str, version: str, package: str) -> Any:
    """Metadata, which libraries such as transformers ask for before they import a package."""
    from importlib.metadata import Distribution  # too slow for every `import rapt`
    from pathlib import Path

    texts = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        "Summary: rapt, standing in\n",
        "top_level.txt": f"{package}\n",
    }

    class Metadata(Distribution):
        def read_text(self, filename: str) -> str | None:
            return texts.get(filename)

        def locate_file(self, path: Any) -> Any:
            return Path(__file__).parent / path

    return Metadata()


class _StandIn:
    """Finds and loads one package's modules. They are rapt's own, so no class exists twice."""

    def __init__(self, package: str) -> None:
        self._name, self._version, self._root = _PACKAGES[package]
        self.package, self._adapter = package, f"{__package__}.{self._name}"

    def _source(self, name: str) -> str | None:
        is_inside = f"{name}.".startswith(f"{self._root}.")
        return self._adapter + name.removeprefix(self._root) if is_inside else None

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        source = self._source(name)
        if name == self.package or (source and find_spec(source)):
            return ModuleSpec(name, cast(Any, self), origin=self._adapter, is_package=True)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        # The slow part, before other threads can find an empty module in sys.modules.
        import_module(self._source(spec.name) or self._adapter)

    def exec_module(self, module: ModuleType) -> None:
        if source := self._source(module.__name__):
            sys.modules[module.__name__] = import_module(source)
        else:  # `xformers` itself, which only holds `ops`
            vars(module).update(__version__=self._version, ops=import_module(self._adapter))

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        name = getattr(context, "name", None)
        if name is None or name.lower().replace("-", "_") == self._name:
            yield _distribution(self._name, self._version, self.package)


def stand_in(*packages: str, shadow: bool = False) -> tuple[str, ...]:
    """Make `flash_attn`, `flash_attn_interface` and `xformers.ops` import as rapt's, from now on.

    Call it before importing anything that looks for them. `importlib.metadata` reports them too.

    Args:
        packages: "flash_attn", "flash_attn_interface" or "xformers"; all by default.
        shadow: also stand in for a package that is installed. Otherwise that is left alone.

    Returns:
        Those of the packages that now resolve to rapt.
    """
    for package in packages:
        if package not in _PACKAGES:
            raise ValueError(f"packages holds {package!r}; expected some of {[*_PACKAGES]}")
    wanted = dict.fromkeys(packages or _PACKAGES)
    served = {finder.package for finder in sys.meta_path if isinstance(finder, _StandIn)}
    others = [package for package in wanted if package not in served]
    if shadow and (imported := [package for package in others if package in sys.modules]):
        raise RuntimeError(
            f"{imported[0]} is already imported; expected stand_in to be called first"
        )
    for package in others:
        if shadow or not (package in sys.modules or find_spec(package)):
            sys.meta_path.insert(0, _StandIn(package))
            served.add(package)
    return tuple(package for package in wanted if package in served)
