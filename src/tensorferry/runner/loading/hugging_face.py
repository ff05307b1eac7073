"""A Hugging Face folder."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from tensorferry.errors import Error, quoted
from tensorferry.files.needs import release
from tensorferry.runner.settings import Settings

# Taken through **kwargs, which would swallow a mistyped name too, and so is not offered.
_HIDDEN_OPTIONS = ("output_hidden_states", "output_attentions")


def load_pretrained(folder: Path, settings: Settings) -> Any:
    try:
        import transformers
    except ImportError:
        raise Error("a Hugging Face model needs transformers: pip install transformers") from None

    # AutoModel would drop the head that the weights were trained with.
    architectures = json.loads((folder / "config.json").read_bytes()).get("architectures")
    name = settings.model_class or (architectures or ["AutoModel"])[0]
    if not hasattr(transformers, name):
        raise Error(
            f"transformers {transformers.__version__} has no class {quoted(name)}; upgrade it, "
            "or load the model in a handler of your own"
        )
    keyword = "dtype" if release(transformers.__version__) >= (5,) else "torch_dtype"
    options = {keyword: settings.dtype} if settings.dtype else {}
    model, report = getattr(transformers, name).from_pretrained(
        folder, output_loading_info=True, **options, **settings.init
    )
    if report["missing_keys"]:
        raise Error(
            f"the weights lack {quoted(', '.join(sorted(report['missing_keys'])), 300)}, so {name} "
            "would serve random ones; name the right class in the setting model_class"
        )
    return model


def is_pretrained(model: object) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)


def keyword_options(model: Any, method: str | None) -> list[str]:
    """The names that the method takes without listing them."""
    if method != "generate":
        return list(_HIDDEN_OPTIONS)
    options = model.generation_config.to_dict()
    return [name for name in options if not name.startswith(("_", "transformers_"))]
