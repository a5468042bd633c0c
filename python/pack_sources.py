"""Usage: pack_sources.py ARCHIVE ROOT FILES. Names each file as the kernels include it."""

import sys
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

target, root, *files = map(Path, sys.argv[1:])
with ZipFile(target, "w") as archive:
    for file in files:
        name = file.relative_to(root) if file.is_relative_to(root) else file.name
        archive.writestr(ZipInfo(str(name)), file.read_bytes(), ZIP_DEFLATED)
