"""Fails if a port in ./config.properties is busy. TorchServe would exit 0, and die in its log."""

import sys
from pathlib import Path

from tensorferry import Error
from tensorferry.engines import settings
from tensorferry.files.properties import read_properties

try:
    settings.resolve(read_properties(Path("config.properties")), usual_ports=True)
except Error as error:
    sys.exit(f"config.properties: {error}. If `make start` left a server running, run `make stop`.")
