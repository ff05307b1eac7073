"""A cross-encoder that scores passages for a query. A higher score is a better match.

pip install sentence-transformers
tensorferry pack cross-encoder/ms-marco-MiniLM-L6-v2 --name rerank \\
    --handler handlers/reranking_handler.py --config handlers/reranking.yaml

answer = client.predict("rerank", {"query": "When does it leave?", "passages": passages})
best = passages[answer["order"][0]]

The scores are those of `CrossEncoder.predict`, with the model's own length, prompt and activation.
The handler takes the steps of `predict` one by one, so that requests can share a batch.

The model has to take text only. A passage that is too long is refused, unless the request has
truncate=True.
"""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

import torch
from sentence_transformers import CrossEncoder

import tensorferry
from tensorferry import InvalidInput

UNCUT = {"text": {"truncation": False, "verbose": False}}


class Reranker(tensorferry.TensorHandler):
    inputs = {
        "query": tensorferry.Spec(str),
        "passages": tensorferry.Spec(list),
        "truncate": tensorferry.Spec(bool, optional=True),
    }

    def load(self, model_dir: str) -> Any:
        folder = Path(model_dir, "pretrained")  # where `pack` puts a Hugging Face model
        if not folder.is_dir():
            raise tensorferry.Error("expected an archive that tensorferry pack made from a model")
        init = dict(self.model_yaml_config.get("tensorferry", {}).get("init") or {})
        trusted = init.pop("trust_remote_code", None) is True
        model = CrossEncoder(
            str(folder),
            device=str(self.device),
            local_files_only=True,
            trust_remote_code=trusted,
            model_kwargs=init,
        )
        # For such a model, the library would open any text that looks like a path or a URL.
        if media := [kind for kind in ("image", "audio", "video") if kind in model.modalities]:
            raise tensorferry.Error(f"expected a model for text only, got one that takes {media}")
        if (count := model.num_labels) != 1:
            raise tensorferry.Error(f"expected a model that gives one score, got {count} labels")
        # To a model that is no cross-encoder, the library adds a head with random weights.
        network = model.transformers_model
        _, report = network.from_pretrained(folder, config=network.config, output_loading_info=True)
        if missing := sorted(report["missing_keys"]):
            raise tensorferry.Error(f"expected a cross-encoder, but the weights lack {missing[:5]}")
        self.has_token_types = "token_type_ids" in model.preprocess([("query", "passage")])
        # In a batch, all that two hooks share is checked after each request, which is slow for a
        # whole network. So `prepare` gets a copy of its own, with None for each weight.
        no_weights = dict.fromkeys(map(id, model.parameters()))
        self.tokenize = copy.deepcopy(model, no_weights).preprocess
        return model.eval()

    def prepare(self, value: dict[str, Any]) -> dict[str, Any]:
        passages = value["passages"]
        if not passages or not all(isinstance(passage, str) for passage in passages):
            raise InvalidInput("expected passages to be a list of one or more str")
        pairs = [(value["query"], passage) for passage in passages]
        prompt = self.model.prompts.get(self.model.default_prompt_name)
        tokens = dict(self.tokenize(pairs, prompt))
        if not value.get("truncate"):
            whole = self.tokenize(pairs, prompt, processing_kwargs=UNCUT)
            longest, index = whole["attention_mask"].sum(1).max(0)
            if longest > (limit := tokens["attention_mask"][index].sum()):
                raise InvalidInput(
                    f"expected at most {limit} tokens, got {longest} in the query and "
                    f"passages[{index}]; split it, or send truncate=True to drop the excess"
                )
        # Some models have no token types. With these, one `pad` setting fits them too.
        tokens.setdefault("token_type_ids", torch.zeros_like(tokens["input_ids"]))
        return tokens

    def forward(self, **tokens: Any) -> torch.Tensor:
        if not self.has_token_types:
            del tokens["token_type_ids"]
        logits: torch.Tensor = self.model(tokens)["scores"]
        return logits

    def finish(self, output: torch.Tensor, value: Any) -> dict[str, torch.Tensor]:
        """The scores in the request's order, and the passages' indices from best to worst."""
        logits = output.float()
        scores = self.model.activation_fn(logits).flatten()
        # A sigmoid rounds all high logits to 1, so the logits decide between equal scores.
        order = logits.flatten().argsort(descending=True, stable=True)
        order = order[scores[order].argsort(descending=True, stable=True)]
        return {"scores": scores, "order": order}

    def examples(self) -> list[dict[str, str | list[str]]]:
        return [{"query": "When does it leave?", "passages": ["It leaves at seven.", "It rains."]}]
