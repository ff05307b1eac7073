"""A Hugging Face language model that streams its likeliest continuation, token by token.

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
        unseen: list[int] = self.tokenizer.encode(prompt)
        room = self.model.config.max_position_embeddings - max_tokens
        if not 0 < len(unseen) <= room:
            raise tensorferry.InvalidInput(
                f"expected a prompt of 1 to {room} tokens beside max_tokens, got {len(unseen)}"
            )
        cache, unshown = None, []
        for _ in range(max_tokens):
            output = self.model(torch.tensor([unseen], device=self.device), past_key_values=cache)
            cache, token = output.past_key_values, int(output.logits[0, -1].argmax())
            if token == self.tokenizer.eos_token_id:
                return
            unseen = [token]
            unshown.append(token)
            text = self.tokenizer.decode(unshown)
            if text.endswith("\ufffd"):  # a character can take several tokens
                text = ""
            else:
                unshown = []
            yield {"id": token, "text": text}

    def examples(self) -> list[dict[str, str | int]]:
        return [{"prompt": "Hello", "max_tokens": 4}]
