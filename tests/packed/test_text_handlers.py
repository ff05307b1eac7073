"""The ready-made handlers for text, against sentence-transformers and transformers."""

import threading

import pytest
import safetensors.torch
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import tensorferry
from tensorferry import Error, InferenceError, InvalidInput
from tensorferry.archive.draft import write_draft
from tensorferry.worker.handler import runner_of
from tests.packed import tiny
from tests.packed.tiny import HANDLERS, loaded

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GPT = "distilbert/distilgpt2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["The ferry leaves the harbour at seven every morning.", "It rains.", "Boats sail at 7."]
SHORT = ["the ferry crosses the river", "it rains", "river"]
AS_TENSOR = {"convert_to_tensor": True}


def batching(job, model):
    return loaded(job, model, config=HANDLERS / f"{job}.yaml", batch_size=2)


def assert_pads(model):
    note = runner_of(model.handler).notes[0]
    assert "share a pass" in note
    assert "padded" in note
    tiny.assert_only_forward_has_the_weights(model)


@pytest.mark.hub
def test_embedding_with_minilm():
    reference = SentenceTransformer(MINILM, device="cpu")
    with batching("embedding", MINILM) as model:
        assert_pads(model)
        torch.testing.assert_close(model.predict(TEXTS), reference.encode(TEXTS, **AS_TENSOR))
        long = "ferry " * 254 + "cheese " * 202
        with pytest.raises(InvalidInput, match=r"at most 256 tokens, got 458 in texts\[1\]"):
            model.predict(["short", long])
        cut = model.predict({"texts": [long], "truncate": True})
        torch.testing.assert_close(cut, reference.encode([long], **AS_TENSOR))
        torch.testing.assert_close(model.predict(["ferry " * 254]), cut)
        for wrong in ([], [1], [["a", "b"]], "one text"):
            with pytest.raises(InvalidInput, match="list"):
                model.predict(wrong)


@pytest.mark.parametrize(
    ("kind", "pooling"), [(transformers.MPNetModel, "mean"), (transformers.LlamaModel, "lasttoken")]
)
def test_embedding_follows_the_whole_recipe(tmp_path, kind, pooling):
    network = modules.Transformer(str(tiny.text_model(kind, tmp_path / "base")), max_seq_length=16)
    layers = [network, modules.Pooling(16, pooling, include_prompt=False), modules.Dense(16, 8)]
    prompts = {"query": "query : ", "other": "the passage : "}
    options = {"prompts": prompts, "default_prompt_name": "other", "truncate_dim": 6}
    SentenceTransformer(modules=layers, **options).save(str(tmp_path / "model"))
    reference = SentenceTransformer(str(tmp_path / "model"), device="cpu")
    with batching("embedding", tmp_path / "model") as model:
        for name in (None, "query"):
            vectors = model.predict({"texts": SHORT} | ({"prompt_name": name} if name else {}))
            torch.testing.assert_close(vectors, reference.encode(SHORT, name, **AS_TENSOR))
        long = ["the river " * 6]  # it would fit without the prompt
        with pytest.raises(InvalidInput, match="at most 16 tokens, got 17"):
            model.predict(long)
        torch.testing.assert_close(model.predict((long, True)), reference.encode(long, **AS_TENSOR))
        with pytest.raises(InvalidInput, match=r"one of \[.*'other'"):
            model.predict({"texts": SHORT, "prompt_name": "typo"})


def test_embedding_with_separate_networks_for_queries_and_documents(tmp_path):
    def route(name):
        folder = tiny.text_model(transformers.BertModel, tmp_path / name)
        return [modules.Transformer(str(folder)), modules.Pooling(16, "cls")]

    router = modules.Router.for_query_document(route("a"), route("b"))
    reference = SentenceTransformer(modules=[router], device="cpu")
    reference.save(str(tmp_path / "model"))
    with loaded("embedding", tmp_path / "model") as model:
        for name in ("query", "document"):
            expected = getattr(reference, f"encode_{name}")(SHORT, **AS_TENSOR)
            vectors = model.predict({"texts": SHORT, "prompt_name": name})
            torch.testing.assert_close(vectors, expected)


def test_random_weights_are_not_served(tmp_path):
    tiny.text_model(transformers.BertModel, tmp_path)
    with pytest.raises(Error, match=r"expected a cross-encoder, but the weights lack .*classifier"):
        loaded("reranking", tmp_path)
    weights = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    del weights["encoder.layer.0.output.dense.weight"]
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(Error, match=r"the weights lack encoder\.layer\.0\.output\.dense\.weight"):
        loaded("embedding", tmp_path)


@pytest.mark.parametrize("job", ["embedding", "reranking"])
def test_a_model_that_would_open_a_text_as_a_file_is_refused(tmp_path, job):
    text = {"vocab_size": 20, "num_key_value_heads": 2, **tiny.SIZES}
    vision = {"image_size": 8, "patch_size": 4, **tiny.SIZES}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, num_labels=1)
    network = transformers.Gemma3ForSequenceClassification(config)
    parts = transformers.CLIPImageProcessorPil(), tiny.word_tokenizer()
    with pytest.raises(Error, match=r"for text only, got one that takes \['image'\]"):
        loaded(job, tiny.saved(tmp_path, network, transformers.CLIPProcessor(*parts)))


def assert_ranks_like(model, reference, request):
    answer = model.predict(request)
    pairs = [(request["query"], passage) for passage in request["passages"]]
    expected = reference.predict(pairs, **AS_TENSOR)
    torch.testing.assert_close(answer["scores"], expected, rtol=0, atol=1e-4)
    assert answer["order"].tolist() == expected.argsort(descending=True).tolist()


@pytest.mark.hub
def test_reranking_with_minilm():
    reference = CrossEncoder(RERANKER, device="cpu")
    query = "When does the ferry leave?"
    with batching("reranking", RERANKER) as model:
        assert_pads(model)
        assert_ranks_like(model, reference, {"query": query, "passages": TEXTS})
        long = {"query": query, "passages": ["word " * 600]}
        with pytest.raises(InvalidInput, match=r"at most 512 tokens, .* passages\[0\]"):
            model.predict(long)
        assert_ranks_like(model, reference, long | {"truncate": True})
        with pytest.raises(InvalidInput, match="one or more str"):
            model.predict((query, []))


@pytest.mark.parametrize("activation", [None, torch.nn.Tanh()], ids=["sigmoid", "its own"])
def test_reranking_with_the_models_activation_and_length(tmp_path, activation):
    tiny.text_model(transformers.XLMRobertaForSequenceClassification, tmp_path, num_labels=1)
    if activation:
        CrossEncoder(str(tmp_path), activation_fn=activation, max_length=20).save(str(tmp_path))
    reference = CrossEncoder(str(tmp_path), device="cpu")
    with batching("reranking", tmp_path) as model:
        assert_pads(model)
        assert_ranks_like(model, reference, {"query": "ferry", "passages": SHORT})
        long = {"query": "ferry", "passages": ["the river " * 40]}
        with pytest.raises(InvalidInput, match=f"at most {20 if activation else 64} tokens"):
            model.predict(long)
        assert_ranks_like(model, reference, long | {"truncate": True})


@pytest.mark.hub
def test_a_search_by_both_models_is_the_same_served_in_process_and_by_hand(tmp_path):
    for name, job, model in [("embed", "embedding", MINILM), ("rerank", "reranking", RERANKER)]:
        write_draft(
            tmp_path / f"{name}.mar", HANDLERS / f"{job}_handler.py", name=name, model=model
        )
    search = tmp_path / "search.mar"
    write_draft(search, HANDLERS / "search_handler.py", name="search", uses=["embed", "rerank"])
    query = "When does the boat leave?"
    request = {"query": query, "passages": TEXTS, "top": 2}
    with tensorferry.load(search) as model:
        local = model.predict(request)
    with tensorferry.serve(tmp_path) as server, server.client() as client:
        torch.testing.assert_close(client.predict("search", request), local)
    ranked = CrossEncoder(RERANKER, device="cpu").rank(query, [TEXTS[0], TEXTS[2]])
    assert local["order"].tolist() == [[0, 2][each["corpus_id"]] for each in ranked]
    assert local["scores"].tolist() == pytest.approx([each["score"] for each in ranked], abs=1e-4)


def streamed(model, **request):
    tokens = list(model.stream(request))
    return [token["id"] for token in tokens], [token["text"] for token in tokens]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its tokenizer is SentencePiece's kind, and spells an unknown character as bytes."""
    recited = ["▁the", "▁ferry", "▁cross", "es", "▁river", "▁", "<0xE7>", "<0x8C>", "<0xAB>"]
    recited += ["<end>", "▁more"]
    merges = [("▁", "t"), ("▁t", "h"), ("▁th", "e")]
    pieces = ["<unk>", "<s>", "</s>", *recited, "t", "h", "e", "▁t", "▁th"]
    tokenizer = transformers.LlamaTokenizer({p: n for n, p in enumerate(pieces)}, merges)
    tokenizer.chat_template = (
        "{% if messages[0].role != 'user' %}{{ raise_exception('the user begins') }}{% endif %}"
        "{{ messages[0].content }}{% if add_generation_prompt %} the{% endif %}"
    )
    model = tiny.reciting(tokenizer.convert_tokens_to_ids(recited), len(pieces))
    model.generation_config.eos_token_id = [2, pieces.index("<end>")]
    with loaded("text_stream", tiny.saved(tmp_path_factory.mktemp("llama"), model, tokenizer)) as m:
        yield m


def test_a_stream_keeps_spaces_and_whole_characters_and_stops_at_any_end_token(llama):
    _, texts = streamed(llama, prompt="the")
    assert texts == [" ferry", " cross", "es", " river", " ", "", "", "猫"]
    assert "".join(streamed(llama, prompt="the", max_tokens=7)[1]) == " ferry crosses river "
    assert [token["text"] for token in llama.stream("the")] == texts


def test_messages_go_through_the_chat_template(llama):
    _, texts = streamed(llama, messages=[{"role": "user", "content": "he"}])
    assert "".join(texts) == "ferry crosses river 猫"
    for request, cause in [
        ({"messages": [{"role": "system", "content": "he"}]}, "refuses the messages: the user be"),
        ({"messages": ["Hello"]}, "expected messages such as"),
        ({"messages": [], "prompt": "the"}, "either a prompt or messages"),
        ({"max_tokens": 1}, "either a prompt or messages"),
        ({"prompt": "the", "max_tokens": -1}, "max_tokens from 1 to 2047"),
        ({"prompt": "the the", "max_tokens": 2047}, "a prompt of 1 to 1 tokens"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            streamed(llama, **request)


def test_generation_ends_with_its_stream_and_its_error_reaches_the_caller(llama):
    threads = set(threading.enumerate())
    stream = llama.handler.forward("the")
    assert next(stream)["text"] == " ferry"
    stream.close()
    assert set(threading.enumerate()) <= threads
    with llama.handler.model.register_forward_pre_hook(lambda *_: 1 / 0):  # noqa: SIM117
        with pytest.raises(InferenceError, match="division by zero"):
            streamed(llama, prompt="the")


@pytest.mark.parametrize("family", ["Bloom", "T5"])
def test_a_stream_is_what_generate_gives(tmp_path, family):
    if family == "T5":
        sizes = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=259, decoder_start_token_id=0, **sizes)
        network = transformers.T5ForConditionalGeneration(config).eval()
    else:
        config = transformers.BloomConfig(vocab_size=259, hidden_size=16, n_layer=1, n_head=2)
        network = transformers.BloomForCausalLM(config).eval()
    # Each token is a byte. Only the letters may come, and none of them twice.
    letters = range(ord("a") + 3, ord("z") + 3)
    network.generation_config.suppress_tokens = [n for n in range(259) if n not in letters]
    network.generation_config.no_repeat_ngram_size = 1
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    prompt = tokenizer("ferry", return_tensors="pt")
    expected = network.generate(**prompt, max_new_tokens=9)[0, -9:].tolist()
    network.generation_config.update(num_beams=3, num_return_sequences=2)
    with loaded("text_stream", tiny.saved(tmp_path, network, tokenizer)) as model:
        ids, texts = streamed(model, prompt="ferry", max_tokens=9)
        with pytest.raises(InvalidInput, match="no chat template"):
            streamed(model, messages=[{"role": "user", "content": "Hello"}])
    assert ids == expected
    assert "".join(texts) == tokenizer.decode(expected)


@pytest.mark.hub
def test_a_served_stream_is_what_distilgpt2_generates_in_process(tmp_path):
    tensorferry.pack(GPT, name="gpt", handler=HANDLERS / "text_stream_handler.py", store=tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT)
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT)
    with tensorferry.serve(tmp_path) as server, server.client() as client:
        assert list(client.signature("gpt").outputs) == ["id", "text"]
        for prompt in ("The ferry crossed the", "猫 猫 猫 猫"):
            tokens = list(client.stream("gpt", {"prompt": prompt, "max_tokens": 12}))
            ids = tokenizer(prompt, return_tensors="pt")
            expected = model.generate(**ids, max_new_tokens=12, do_sample=False)[0, -12:].tolist()
            assert [token["id"] for token in tokens] == expected
            shown = max(count for count, token in enumerate(tokens, 1) if token["text"])
            text = "".join(token["text"] for token in tokens)
            assert text == tokenizer.decode(expected[:shown])
            assert "\ufffd" not in text
        with pytest.raises(InvalidInput, match="prompt of 1 to 992 tokens"):
            list(client.stream("gpt", ""))
