"""A Hugging Face language model that streams its reply token by token, by greedy decoding.

tensorferry pack distilbert/distilgpt2 --name gpt --handler handlers/text_stream_handler.py

for token in client.stream("gpt", {"prompt": "Once upon a time"}):
    print(token["text"], end="", flush=True)
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoTokenizer

import tensorferry


class TextStream(tensorferry.TensorHandler):
    inputs = {"prompt": tensorferry.Spec(str), "max_tokens": tensorferry.Spec(int, optional=True)}

    def load(self, model_dir: str) -> Any:
        model = super().load(model_dir)
        self.tokenizer: Any = AutoTokenizer.from_pretrained(model.name_or_path)
        return model

    def forward(self, prompt: str, max_tokens: int = 32) -> Iterator[dict[str, int | str]]:
        new_tokens: list[int] = self.tokenizer.encode(prompt)
        room = self.model.config.max_position_embeddings - max_tokens
        if not 0 < len(new_tokens) <= room:
            raise tensorferry.InvalidInput(
                f"expected a prompt of 1 to {room} tokens, so that max_tokens={max_tokens} more "
                f"fit the model's context, got {len(new_tokens)}"
            )
        cache, pending = None, []
        for _ in range(max_tokens):
            input_ids = torch.tensor([new_tokens], device=self.device)
            output = self.model(input_ids, past_key_values=cache)
            cache, token = output.past_key_values, int(output.logits[0, -1].argmax())
            if token == self.tokenizer.eos_token_id:
                return
            new_tokens = [token]  # the cache holds the earlier ones
            pending.append(token)
            text = self.tokenizer.decode(pending)
            if text.endswith("\ufffd"):  # an incomplete character: wait for its other tokens
                text = ""
            else:
                pending = []
            yield {"id": token, "text": text}

    def examples(self) -> list[dict[str, str | int]]:
        return [{"prompt": "Hello", "max_tokens": 4}]
