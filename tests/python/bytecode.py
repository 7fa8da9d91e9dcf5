"""Importing this gives the tests' processes a cache of bytecode if torch has none and may not be given one, as in many
containers. Otherwise each of them would compile torch and transformers anew, which takes longer than most tests."""

import importlib.util
import os
import sys
from pathlib import Path

if sys.dont_write_bytecode and not (sys.pycache_prefix or os.path.exists(importlib.util.find_spec("torch").cached)):
    sys.pycache_prefix = str(Path(__file__).parents[2] / "build" / "bytecode")
    sys.dont_write_bytecode = False
    os.environ["PYTHONPYCACHEPREFIX"] = sys.pycache_prefix
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
