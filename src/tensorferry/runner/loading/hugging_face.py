"""A Hugging Face folder."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from tensorferry.errors import Error, printable, quoted
from tensorferry.files import needs
from tensorferry.runner.loading import versions
from tensorferry.runner.settings import Settings

# Models take these through **kwargs. Other keywords are refused, so that a typo is not ignored.
_HIDDEN_OPTIONS = ("output_hidden_states", "output_attentions")


def load_pretrained(folder: Path, settings: Settings) -> Any:
    try:
        import transformers
    except ImportError:
        raise Error("a Hugging Face model needs transformers: pip install transformers") from None

    config = json.loads((folder / "config.json").read_bytes())
    _check_version(config, transformers.__version__)
    # AutoModel would drop the head that the weights were trained with.
    name = settings.model_class or (config.get("architectures") or ["AutoModel"])[0]
    if not hasattr(transformers, name):
        raise Error(
            f"transformers {transformers.__version__} has no class {quoted(name)}; upgrade it, "
            "or load the model in a handler of your own"
        )
    running = needs.release(transformers.__version__)
    if running >= (4, 52) and needs.has_pickled_weights(folder):
        alternative = "save the model again with save_pretrained, which writes safetensors"
        versions.require(needs.PICKLED_PRETRAINED_SINCE, "reading pytorch_model.bin", alternative)
    options = {}
    if settings.dtype or not {"dtype", "torch_dtype"} & settings.init.keys():
        # The saved dtype is the default of transformers 5, while 4 would cast to float32.
        options["dtype" if running >= (4, 56) else "torch_dtype"] = settings.dtype or "auto"
    model, report = getattr(transformers, name).from_pretrained(
        folder, output_loading_info=True, **options, **settings.init
    )
    if report["missing_keys"]:
        raise Error(
            f"the weights lack {quoted(', '.join(sorted(report['missing_keys'])), 300)}, so {name} "
            "would serve random ones; name the right class in the setting model_class"
        )
    return model


def _check_version(config: dict[str, Any], running: str) -> None:
    """Refuse or warn about a newer config: transformers ignores settings that it does not know."""
    saved = printable(str(config.get("transformers_version")))
    if needs.release(saved)[:1] <= needs.release(running)[:1]:
        return
    origin = f"this model was saved by transformers {saved}"
    if needs.release(running) < (5,) and (setting := needs.misread_by_transformers_4(config)):
        raise Error(
            f"{origin}, and transformers {running} would answer wrongly, as it misreads a config "
            f"with {setting}. Serve it with transformers 5, which needs Python 3.10 or later, or "
            "pack a folder that transformers 4 saved"
        )
    print(
        f"warning: {origin}, and transformers {running} ignores any setting that it does not "
        "know. Compare its answers with those of the version that saved it",
        file=sys.stderr,
    )


def is_pretrained(model: object) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)


def keyword_options(model: Any, method: str | None) -> list[str]:
    """The keyword arguments that the method accepts through **kwargs."""
    if method != "generate":
        return list(_HIDDEN_OPTIONS)
    options = model.generation_config.to_dict()
    return [name for name in options if not name.startswith(("_", "transformers_"))]
