# ruff: noqa: F821  (lit defines `config`)
import os
import sys
from pathlib import Path

import lit.formats

config.name = "Tilewright"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".test"]
config.test_exec_root = str(Path(__file__).parent.parent / "build" / "lit")
config.environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
config.substitutions.append(("FileCheck", "filecheck"))
