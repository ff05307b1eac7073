"""Sentence embeddings. Takes a list of texts, and returns a normalized float32 vector for each.

tensorferry pack sentence-transformers/all-MiniLM-L6-v2 --name embed \\
    --handler handlers/embedding_handler.py --config handlers/embedding.yaml

vectors = client.predict("embed", ["A ferry crosses the river.", "It rains."])

The handler averages over the tokens, as MiniLM, MPNet and E5 expect. For a model that uses its
first token, such as BGE, change `forward`.
"""

from typing import Any

import torch
from transformers import AutoTokenizer

import tensorferry


class Embedder(tensorferry.TensorHandler):
    inputs = {"texts": tensorferry.Spec(list), "truncate": tensorferry.Spec(bool, optional=True)}

    def load(self, model_dir: str) -> Any:
        model = super().load(model_dir)
        self.tokenizer: Any = AutoTokenizer.from_pretrained(model.name_or_path)
        self.max_tokens = min(self.tokenizer.model_max_length, model.config.max_position_embeddings)
        return model

    def prepare(self, value: dict[str, Any]) -> dict[str, torch.Tensor]:
        texts = value["texts"]
        if not texts or not all(isinstance(text, str) for text in texts):
            raise tensorferry.InvalidInput("expected texts to be a list of one or more str")
        limit = {"truncation": True, "max_length": self.max_tokens} if value.get("truncate") else {}
        tokens = self.tokenizer(texts, padding=True, return_tensors="pt", **limit)
        longest, index = tokens["attention_mask"].sum(1).max(0)
        if longest > self.max_tokens:
            raise tensorferry.InvalidInput(
                f"expected at most {self.max_tokens} tokens, got {longest} in texts[{index}]; "
                "split it, or send truncate=True to drop the excess"
            )
        return {"input_ids": tokens["input_ids"], "attention_mask": tokens["attention_mask"]}

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        states = self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        # Once normalized, the sum equals the mean. The mask leaves out the padding.
        total = (states.float() * attention_mask[..., None]).sum(1)
        return torch.nn.functional.normalize(total, dim=1)

    def examples(self) -> list[dict[str, list[str]]]:
        return [{"texts": ["A ferry crosses the river every morning.", "It rains."]}]
