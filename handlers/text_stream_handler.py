"""A Hugging Face language model that streams its reply token by token, by greedy decoding.

tensorferry pack distilbert/distilgpt2 --name gpt --handler handlers/text_stream_handler.py

for token in client.stream("gpt", {"prompt": "Once upon a time"}):
    print(token["text"], end="", flush=True)

A prompt goes to the model as it is. To talk to a chat model through its chat template, send
{"messages": [{"role": "user", "content": "What is a ferry?"}]} instead.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jinja2
import torch
from transformers import AutoTokenizer

import tensorferry
from tensorferry import InvalidInput

GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
CACHES = ("cache", "past_key_values")  # its name depends on the version of transformers


def greedy(
    model: Any, input_ids: torch.Tensor, logits_processor: Any, stopping_criteria: Any, **given: Any
) -> Iterator[int]:
    """Each new token. `generate` prepares the arguments, and would run its own loop to the end.

    The cache is this generator's own, so a worker can step several of them in turn.
    """
    is_paired = model.config.is_encoder_decoder
    fixed = ("encoder_outputs", "attention_mask") if is_paired else ("logits_to_keep",)
    inputs = {name: given[name] for name in (*fixed, *CACHES) if given.get(name) is not None}
    has_cache = not inputs.keys().isdisjoint(CACHES)
    unseen = input_ids
    while True:
        inputs["decoder_input_ids" if is_paired else "input_ids"] = unseen
        output = model(**inputs, use_cache=has_cache)
        scores = logits_processor(input_ids, output.logits[:, -1].float())
        input_ids = torch.cat([input_ids, scores.argmax(-1, keepdim=True)], -1)
        unseen = input_ids[:, -1:] if has_cache else input_ids
        yield int(input_ids[0, -1])
        if stopping_criteria(input_ids, scores).all():
            return


def is_message(message: Any) -> bool:
    keys = ("role", "content")
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in keys)


class TextStream(tensorferry.TensorHandler):
    inputs = {
        "prompt": tensorferry.Spec(str, optional=True),
        "max_tokens": tensorferry.Spec(int, optional=True),
        "messages": tensorferry.Spec(list, optional=True),
    }

    def load(self, model_dir: str) -> Any:
        model = super().load(model_dir)
        if not model.can_generate():
            raise tensorferry.Error(f"expected a language model, got a {type(model).__name__}")
        init = self.model_yaml_config.get("tensorferry", {}).get("init") or {}
        self.tokenizer: Any = AutoTokenizer.from_pretrained(
            model.name_or_path, trust_remote_code=init.get("trust_remote_code") is True
        )
        ends = model.generation_config.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id]
        self.end_tokens = [token for token in ends if token is not None]
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self.context_length = positions or self.tokenizer.model_max_length
        return model

    def forward(
        self, prompt: str | None = None, max_tokens: int = 32, messages: list[Any] | None = None
    ) -> Iterator[dict[str, int | str]]:
        ids = self.encode(prompt, messages)
        self.check_length(len(ids), max_tokens)
        # A token's text depends on those before it, as with the space that starts a word. So the
        # whole text is decoded each time, with the prompt if the model continues that.
        continues = prompt is not None and not self.model.config.is_encoder_decoder
        so_far = list(ids) if continues else []
        sent = len(self.decode(so_far))
        options: dict[str, Any] = {"max_new_tokens": max_tokens}
        options["eos_token_id"] = self.end_tokens or None
        start = torch.tensor([ids], device=self.device)
        options["attention_mask"] = torch.ones_like(start)
        for token in self.model.generate(start, custom_generate=greedy, **GREEDY, **options):
            if token in self.end_tokens:
                return
            so_far.append(token)
            # An incomplete character waits for its other tokens.
            text = self.decode(so_far).rstrip("\ufffd")[sent:]
            sent += len(text)
            yield {"id": token, "text": text}

    def encode(self, prompt: str | None, messages: list[Any] | None) -> list[int]:
        if (prompt is None) == (messages is None):
            raise InvalidInput("expected either a prompt or messages")
        if messages is None:
            return list(self.tokenizer.encode(prompt, verbose=False))
        if not messages or not all(map(is_message, messages)):
            raise InvalidInput('expected messages such as [{"role": "user", "content": "Hello"}]')
        if not self.tokenizer.chat_template:
            raise InvalidInput("this model has no chat template; send a prompt")
        try:
            text = self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except jinja2.TemplateError as error:
            raise InvalidInput(f"the model's chat template refuses the messages: {error}") from None
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, ids: list[int]) -> str:
        # The clean-up would change text that has been sent.
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self.tokenizer.decode(ids, **options))

    def check_length(self, count: int, max_tokens: int) -> None:
        if not 0 < max_tokens < self.context_length:
            raise InvalidInput(
                f"expected max_tokens from 1 to {self.context_length - 1}, got {max_tokens}"
            )
        room = self.context_length - (0 if self.model.config.is_encoder_decoder else max_tokens)
        if not 0 < count <= room:
            raise InvalidInput(
                f"expected a prompt of 1 to {room} tokens, so that max_tokens={max_tokens} more "
                f"fit the model's context, got {count}"
            )

    def examples(self) -> list[dict[str, str | int]]:
        return [{"prompt": "Hello", "max_tokens": 4}]
