"""Sentence embeddings. Takes a list of texts, and returns a float32 vector for each.

pip install sentence-transformers
tensorferry pack sentence-transformers/all-MiniLM-L6-v2 --name embed \\
    --handler handlers/embedding_handler.py --config handlers/embedding.yaml

vectors = client.predict("embed", ["A ferry crosses the river.", "It rains."])
vectors = client.predict("embed", {"texts": ["When does it leave?"], "prompt_name": "query"})

The vectors are those of `SentenceTransformer.encode`, with the model's own length, prompts,
pooling, dense layers and normalization. The handler takes the steps of `encode` one by one, so
that requests can share a batch.

The model has to take text only. A text that is too long is refused, unless the request has
truncate=True. For a static embedding model, leave out embedding.yaml.
"""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

import torch
from sentence_transformers import SentenceTransformer

import tensorferry
from tensorferry import InvalidInput

UNCUT = {"text": {"truncation": False, "verbose": False}}


class Embedder(tensorferry.TensorHandler):
    inputs = {
        "texts": tensorferry.Spec(list),
        "truncate": tensorferry.Spec(bool, optional=True),
        "prompt_name": tensorferry.Spec(str, optional=True),
    }

    def load(self, model_dir: str) -> Any:
        folder = Path(model_dir, "pretrained")  # where `pack` puts a Hugging Face model
        if not folder.is_dir():
            raise tensorferry.Error("expected an archive that tensorferry pack made from a model")
        init = dict(self.model_yaml_config.get("tensorferry", {}).get("init") or {})
        trusted = init.pop("trust_remote_code", None) is True
        model = SentenceTransformer(
            str(folder),
            device=str(self.device),
            local_files_only=True,
            trust_remote_code=trusted,
            model_kwargs=init,
        )
        # For such a model, the library would open any text that looks like a path or a URL.
        if media := [kind for kind in ("image", "audio", "video") if kind in model.modalities]:
            raise tensorferry.Error(f"expected a model for text only, got one that takes {media}")
        if (network := model.transformers_model) and (folder / "config.json").is_file():
            # The library fills in missing weights at random. It never uses BERT's pooler.
            options = {"config": network.config, "output_loading_info": True}
            missing = network.from_pretrained(folder, **options)[1]["missing_keys"]
            if used := sorted(key for key in missing if not key.startswith("pooler.")):
                raise tensorferry.Error(f"the weights lack {', '.join(used[:5])}")
        # In a batch, all that two hooks share is checked after each request, which is slow for a
        # whole network. So `prepare` gets a copy of its own, with None for each weight.
        no_weights = dict.fromkeys(map(id, model.parameters()))
        self.tokenize = copy.deepcopy(model, no_weights).preprocess
        return model.eval()

    def prepare(self, value: dict[str, Any]) -> dict[str, Any]:
        texts = value["texts"]
        name = value.get("prompt_name")
        if not texts or not all(isinstance(text, str) for text in texts):
            raise InvalidInput("expected texts to be a list of one or more str")
        if name is not None and name not in self.model.prompts:
            raise InvalidInput(f"expected prompt_name to be one of {list(self.model.prompts)}")
        options = {"prompt": self.model.prompts.get(name or self.model.default_prompt_name)}
        if name in ("query", "document"):  # a model may have other layers or lengths for each
            options["task"] = name
        tokens = dict(self.tokenize(texts, **options))
        if "attention_mask" in tokens and not value.get("truncate"):
            whole = self.tokenize(texts, processing_kwargs=UNCUT, **options)
            longest, index = whole["attention_mask"].sum(1).max(0)
            if longest > (limit := tokens["attention_mask"][index].sum()):
                raise InvalidInput(
                    f"expected at most {limit} tokens, got {longest} in texts[{index}]; "
                    "split it, or send truncate=True to drop the excess"
                )
        if "token_type_ids" in tokens and not tokens["token_type_ids"].any():
            del tokens["token_type_ids"]  # zeros are the default, so `pad` need not name them
        return tokens

    def forward(self, **tokens: Any) -> torch.Tensor:
        vectors: torch.Tensor = self.model(tokens)["sentence_embedding"]
        return vectors[:, : self.model.truncate_dim].float()

    def examples(self) -> list[dict[str, Any]]:
        example = {"texts": ["A ferry crosses the river every morning.", "It rains."]}
        return [example, *({**example, "prompt_name": name} for name in self.model.prompts)]
