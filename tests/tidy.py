"""Usage: tidy.py BUILD. Runs clang-tidy on each file of a build, in one of its variants.

Kernels are checked as the C that the emulator compiles.
"""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

commands = json.loads((Path(sys.argv[1]) / "compile_commands.json").read_text())
last_of_each = {command["file"]: command for command in commands}
with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
    (Path(folder) / "compile_commands.json").write_text(json.dumps(list(last_of_each.values())))

    def check(file):
        return subprocess.run(
            ["clang-tidy", "--quiet", "-p", folder, file], capture_output=True, text=True
        )

    failures = [done for done in pool.map(check, last_of_each) if done.returncode]
for done in failures:
    print(done.stdout or done.stderr)
print(f"clang-tidy: {len(failures)} of {len(last_of_each)} files have findings")
sys.exit(bool(failures))
