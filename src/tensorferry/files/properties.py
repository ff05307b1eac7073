"""TorchServe's config.properties."""

import os
import re
from pathlib import Path


def read_properties(path: Path) -> dict[str, str]:
    """Parse Java .properties, expanding TorchServe's $$VARIABLES$$ but no character escapes."""
    text = re.sub(r"(?m)^[ \t]*[#!].*", "", path.read_text("latin-1"))
    text = re.sub(r"\\\n[ \t]*", "", text)
    text = re.sub(r"\$\$(\w+)\$\$", lambda match: os.environ.get(match[1], ""), text)
    return dict(re.findall(r"(?m)^[ \t]*(\w+)[ \t]*[=: \t][ \t]*(.*)$", text))
