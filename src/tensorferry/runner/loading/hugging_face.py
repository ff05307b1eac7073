"""A Hugging Face folder."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from tensorferry.errors import Error, listed, printable, quoted
from tensorferry.files import needs
from tensorferry.files.own_code import check_trust
from tensorferry.runner.loading import versions
from tensorferry.runner.settings import Settings

# Models take these through **kwargs. Other keywords are refused, so that a typo is not ignored.
_HIDDEN_OPTIONS = ("output_hidden_states", "output_attentions")
_ONLY_FOR_TRAINING = ("masked_spec_embed",)  # many checkpoints of speech models leave it out


def load_pretrained(folder: Path, settings: Settings) -> Any:
    try:
        import transformers
    except ImportError:
        raise Error("a Hugging Face model needs transformers: pip install transformers") from None

    config = json.loads((folder / "config.json").read_bytes())
    _check_version(config, transformers.__version__)
    check_trust(folder, settings.init)
    kind = _model_class(folder, config, settings.model_class)
    running = needs.release(transformers.__version__)
    if running >= (4, 52) and needs.has_pickled_weights(folder):
        alternative = "save the model again with save_pretrained, which writes safetensors"
        versions.require(needs.PICKLED_PRETRAINED_SINCE, "reading pytorch_model.bin", alternative)
    options = dict(settings.init)
    if own_config := (config.get("auto_map") or {}).get("AutoConfig"):
        config_class = _own_class(folder, own_config)
        loaded, options = config_class.from_pretrained(folder, return_unused_kwargs=True, **options)
        options["config"] = loaded
    if settings.dtype or not {"dtype", "torch_dtype"} & settings.init.keys():
        # The saved dtype is the default of transformers 5, while 4 would cast to float32.
        options["dtype" if running >= (4, 56) else "torch_dtype"] = settings.dtype or "auto"
    options.pop("code_revision", None)  # `pack` has used it
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    if missing := [key for key in report["missing_keys"] if not key.endswith(_ONLY_FOR_TRAINING)]:
        raise Error(
            f"the weights lack {quoted(', '.join(sorted(missing)), 300)}, so {kind.__name__} "
            "would serve random ones; name the right class in the setting model_class"
        )
    return model


def _model_class(folder: Path, config: dict[str, Any], chosen: str | None) -> Any:
    """The class that the user chose or that saved the weights. The folder's own code goes first."""
    import transformers

    auto_map = config.get("auto_map") or {}
    own = {auto: path for auto, path in auto_map.items() if auto.startswith("AutoModel")}
    by_name = {path.rpartition(".")[2]: path for path in own.values()}
    # AutoModel would drop the head that the weights were trained with.
    name = chosen or (config.get("architectures") or ["AutoModel"])[0]
    if path := own.get(name) or by_name.get(name):
        return _own_class(folder, path)
    if by_name and not chosen:
        if len(by_name) > 1:
            raise Error(
                f"the model's own code has no class {quoted(name)}; name one of "
                f"{listed(by_name)} in the setting model_class"
            )
        return _own_class(folder, *by_name.values())
    if not hasattr(transformers, name):
        raise Error(
            f"transformers {transformers.__version__} has no class {quoted(name)}; upgrade it, "
            "or load the model in a handler of your own"
        )
    return getattr(transformers, name)


def _own_class(folder: Path, path: str) -> Any:
    """Import `module.Class` from the folder, as a package of its own.

    transformers would import a copy from a cache, which can hold another model's file of that name.
    """
    if "--" in path:
        raise Error(
            f"the model's class {quoted(path)} is in another repository; make the archive with "
            "tensorferry pack, which takes that code along"
        )
    package = f"pretrained_{hashlib.sha256(bytes(folder.resolve())).hexdigest()[:16]}"
    spec = ModuleSpec(package, None, is_package=True)
    spec.submodule_search_locations = [str(folder)]
    sys.modules.setdefault(package, importlib.util.module_from_spec(spec))
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"{package}.{module}"), name)


def _check_version(config: dict[str, Any], running: str) -> None:
    """Refuse a newer config, as transformers ignores the settings that it does not know."""
    saved = printable(str(config.get("transformers_version")))
    saved_major = needs.release(saved)[:1]
    running_major = needs.release(running)[:1]
    if saved_major <= running_major:
        return
    what = "its config"
    if (saved_major, running_major) == ((5,), (4,)):
        if not (setting := needs.misread_by_transformers_4(config)):
            return
        what = f"a config with {printable(setting)}"
    raise Error(
        f"this model was saved by transformers {saved}, and transformers {running} "
        f"would answer wrongly if it misread {what}. Serve it with transformers {saved_major[0]}, "
        f"or pack a folder that transformers {running} saved"
    )


def is_pretrained(model: object) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)


def keyword_options(model: Any, method: str | None) -> list[str]:
    """The keyword arguments that the method accepts through **kwargs."""
    if method != "generate":
        return list(_HIDDEN_OPTIONS)
    options = model.generation_config.to_dict()
    return [name for name in options if not name.startswith(("_", "transformers_"))]
