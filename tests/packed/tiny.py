"""Small Hugging Face models with random weights, saved as their libraries save them."""

import json

import tokenizers
import torch
import transformers

import tensorferry
from tensorferry.worker.handler import runner_of
from tests.paths import ROOT

HANDLERS = ROOT / "handlers"
WORDS = ["the", "ferry", "crosses", "river", "it", "rains", "query", "passage", ":", "."]
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.4}


def loaded(job, model, **options):
    return tensorferry.load(HANDLERS / f"{job}_handler.py", model=model, **options)


def assert_only_forward_has_the_weights(model):
    """A batch would otherwise have all the layers checked after each request."""
    layers = {layer for layer in model.handler.model.modules() if list(layer.parameters())}
    hooks = runner_of(model.handler).state.hooks()
    assert [name for name in hooks if layers.intersection(hooks[name].layers())] == ["forward"]


def word_tokenizer(**options):
    vocabulary = {word: n for n, word in enumerate(["<s>", "<pad>", "</s>", "<unk>", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special, **options)


def text_model(kind, folder, **options):
    model = kind(kind.config_class(vocab_size=20, **SIZES, **options)).eval()
    return saved(folder, model, word_tokenizer(model_max_length=64))


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def reciting(tokens, vocabulary_size, **options):
    """A Llama that follows each of these distinct tokens with the next one."""
    sizes = SIZES | {"hidden_size": 32}
    config = transformers.LlamaConfig(vocab_size=vocabulary_size, **sizes, **options)
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.fill_("norm" in name)
    for number, (token, following) in enumerate(zip(tokens, tokens[1:])):
        model.model.embed_tokens.weight[token] = torch.eye(32)[number]
        model.lm_head.weight[following, number] = 1
    return model
