import pytest
import transformers

import tensorferry
from tests.paths import ROOT

pytestmark = pytest.mark.hub

GPT = "distilbert/distilgpt2"


def test_distilgpt2_streams_what_it_generates_in_process(tmp_path):
    handler = ROOT / "handlers" / "text_stream_handler.py"
    archive = tensorferry.pack(GPT, name="gpt", handler=handler, store=tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT)
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT)
    with tensorferry.serve(archive) as server, server.client() as client:
        assert list(client.signature("gpt").outputs) == ["id", "text"]
        for prompt in ("The ferry crossed the", "猫 猫 猫 猫"):
            tokens = list(client.stream("gpt", {"prompt": prompt, "max_tokens": 12}))
            ids = tokenizer(prompt, return_tensors="pt")
            expected = model.generate(**ids, max_new_tokens=12, do_sample=False)[0, -12:].tolist()
            assert [token["id"] for token in tokens] == expected
            text = "".join(token["text"] for token in tokens)
            assert text
            assert tokenizer.decode(expected).startswith(text)
            assert "\ufffd" not in text
            assert tokens[-1]["text"] == "" or text == tokenizer.decode(expected)
        with pytest.raises(tensorferry.InvalidInput, match="prompt of 1 to 992 tokens"):
            list(client.stream("gpt", ""))
