"""The server, as the Open Inference Protocol describes one."""

from typing import Any

from tensorferry import __version__

METADATA: dict[str, Any] = {
    "name": "tensorferry",
    "version": __version__,
    "extensions": ["binary_tensor_data", "classification", "model_configuration"],
}
