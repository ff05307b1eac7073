"""Finds the passages that answer a query: by embeddings first, and then with a cross-encoder.

Pack the models "embed" and "rerank" as their handlers say, and then:

tensorferry pack --name search --handler handlers/search_handler.py --uses embed --uses rerank
tensorferry serve model_store

answer = client.predict("search", {"query": "When does it leave?", "passages": passages})
best = passages[answer["order"][0]]
"""

from __future__ import annotations

from typing import Any

import torch

import tensorferry


class Search(tensorferry.TensorHandler):
    def load(self, model_dir: str) -> None:
        return None

    def forward(self, query: str, passages: list[str], top: int = 3) -> dict[str, torch.Tensor]:
        """The indices of the `top` best passages, from best to worst, and their scores."""
        if top < 1 or not passages:
            raise tensorferry.InvalidInput("expected one or more passages, and top to be 1 or more")
        vectors = self.call_model("embed", [query, *passages])
        closeness = torch.cosine_similarity(vectors[:1], vectors[1:])
        nearest = closeness.topk(min(top, len(passages))).indices
        shortlist = [passages[index] for index in nearest]
        ranked = self.call_model("rerank", {"query": query, "passages": shortlist})
        return {"order": nearest[ranked["order"]], "scores": ranked["scores"][ranked["order"]]}

    def examples(self) -> list[dict[str, Any]]:
        return [{"query": "When does it leave?", "passages": ["It leaves at seven.", "It rains."]}]
