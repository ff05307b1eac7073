"""A cross-encoder that scores passages for a query. A higher score is a better match.

tensorferry pack cross-encoder/ms-marco-MiniLM-L6-v2 --name rerank \\
    --handler handlers/reranking_handler.py --config handlers/reranking.yaml

answer = client.predict("rerank", {"query": "When does it leave?", "passages": passages})
best = passages[answer["order"][0]]
"""

from __future__ import annotations

from typing import Any

import torch
from transformers import AutoTokenizer

import tensorferry


class Reranker(tensorferry.TensorHandler):
    inputs = {
        "query": tensorferry.Spec(str),
        "passages": tensorferry.Spec(list),
        "truncate": tensorferry.Spec(bool, optional=True),
    }

    def load(self, model_dir: str) -> Any:
        model = super().load(model_dir)
        if (count := model.config.num_labels) != 1:
            raise tensorferry.Error(f"expected a model that gives one score, got {count} labels")
        self.tokenizer: Any = AutoTokenizer.from_pretrained(model.name_or_path)
        self.max_tokens = min(self.tokenizer.model_max_length, model.config.max_position_embeddings)
        return model

    def prepare(self, value: dict[str, Any]) -> dict[str, torch.Tensor]:
        passages = value["passages"]
        if not passages or not all(isinstance(passage, str) for passage in passages):
            raise tensorferry.InvalidInput("expected passages to be a list of one or more str")
        queries = [value["query"]] * len(passages)
        limit = {"truncation": True, "max_length": self.max_tokens} if value.get("truncate") else {}
        tokens = self.tokenizer(queries, passages, padding=True, return_tensors="pt", **limit)
        longest, index = tokens["attention_mask"].sum(1).max(0)
        if longest > self.max_tokens:
            raise tensorferry.InvalidInput(
                f"expected at most {self.max_tokens} tokens, got {longest} in the query and "
                f"passages[{index}]; split it, or send truncate=True to drop the excess"
            )
        return dict(tokens)

    def finish(self, output: Any, value: Any) -> dict[str, torch.Tensor]:
        """The scores in the request's order, and the passages' indices from best to worst."""
        scores = output["logits"][:, 0].float()
        return {"scores": scores, "order": scores.argsort(descending=True, stable=True)}

    def examples(self) -> list[dict[str, str | list[str]]]:
        return [{"query": "When does it leave?", "passages": ["It leaves at seven.", "It rains."]}]
