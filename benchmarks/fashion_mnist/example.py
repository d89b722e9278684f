"""The examples' data reader and small network, which lie outside any package."""

import importlib
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "examples" / "fashion_mnist"))
task = importlib.import_module("task")
