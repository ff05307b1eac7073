"""Run in .venv: packs each format into FOLDER, with a request and its answer."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers

import tensorferry
from tests.handlers.net import Net


class Framed(torch.nn.Module):
    def forward(self, x):
        return x if x.shape[1] % 4 else -x


class Hashing(torch.nn.Module):
    def forward(self, x):
        return torch.hash_tensor(x).to(torch.int64)  # new in torch 2.9


class Doubling(tensorferry.TensorHandler):
    def load(self, model_dir):
        return lambda x: x * 2


def main(folder):
    torch.manual_seed(0)
    net = Net().eval()
    x = torch.rand(3, 4)
    ids = torch.randint(50, (3, 9))
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 50}
    config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    bert = transformers.BertForSequenceClassification(config).eval()
    bert.save_pretrained(folder / "bert")
    bert.config.save_pretrained(folder / "pickled")
    torch.save(bert.state_dict(), folder / "pickled" / "pytorch_model.bin")
    transformers.BertModel(config).to(torch.bfloat16).save_pretrained(folder / "half")
    rope = {"rope_type": "default", "rope_theta": 5e5}
    llama = transformers.LlamaConfig(
        num_hidden_layers=1, num_attention_heads=1, rope_parameters=rope, **sizes
    )
    transformers.LlamaModel(llama).save_pretrained(folder / "llama")
    torch.save(net.state_dict(), folder / "net.pth")
    free = ({0: torch.export.Dim("batch")},)
    torch.onnx.export(net, (x,), folder / "net.onnx", dynamic_shapes=free)

    def pack(name, model, example=x, store="portable", **options):
        options |= {"store": folder / store, "batch_size": 2, "progress": False}
        tensorferry.pack(model, name=name, examples=[example], **options)

    timed = {"x": tensorferry.Spec(torch.float32, ("batch", "time"))}
    pack("export", Framed(), store="tied", inputs=timed)
    pack("bytecode", None, store="tied", handler=Doubling)
    with ThreadPoolExecutor(2) as pool:
        packs = [
            pool.submit(pack, "bert", folder / "bert", ids, dtype="float32"),
            pool.submit(pack, "script", torch.jit.script(net)),
            pool.submit(pack, "class", Net, weights=folder / "net.pth"),
            pool.submit(pack, "onnx", folder / "net.onnx"),
            pool.submit(pack, "operator", torch.jit.script(Hashing()), store="tied"),
        ]
    for done in packs:
        done.result()
    with torch.no_grad():
        calls = dict.fromkeys(["script", "class", "onnx"], (x, net(x)))
        calls["bert"] = ids, dict(bert(ids))
    facts = {"calls": calls, "torch": str(torch.__version__), "python": sys.version_info[:2]}
    (folder / "facts").write_bytes(tensorferry.encode(facts))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
