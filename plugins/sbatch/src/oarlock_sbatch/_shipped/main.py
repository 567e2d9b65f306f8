"""Runs one of the programs. A replica's files share one folder, which this makes a package."""

import importlib
import os
import sys
import types

if __name__ == "__main__":
    package = sys.modules["batch"] = types.ModuleType("batch")
    package.__path__ = [os.path.dirname(os.path.abspath(__file__))]
    sys.path.append(package.__path__[0])
    sys.dont_write_bytecode = True
    sys.exit(importlib.import_module(f"batch.{sys.argv[1]}").main(*sys.argv[2:]))
