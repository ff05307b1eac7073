"""`pack` with an older torch."""

import zipfile

import pytest
import torch
import transformers
from torch import nn

import tensorferry
from tensorferry.runner.loading.versions import KEEPS_GUARDS, RUNNING


def exported(module, *examples):
    return tensorferry.load(tensorferry.TensorHandler, model=module, examples=examples)


def test_a_live_module_is_packed_and_served(tmp_path, capsys):
    model = nn.Conv2d(3, 17, 4, stride=4)
    image = torch.rand(1, 3, 320, 256)
    archive = tensorferry.pack(model, name="heat", examples=[image], store=tmp_path)
    with tensorferry.serve(archive) as server:
        torch.testing.assert_close(server.client().predict("heat", image), model(image))
    assert "needs Python 3.9 or later; torch {}.{}, as".format(*RUNNING) in capsys.readouterr().err


def test_a_transformer_layer_exports_with_a_free_length():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    x = torch.rand(3, 7, 8)
    model = exported(layer, torch.rand(1, 5, 8), torch.rand(1, 9, 8))
    torch.testing.assert_close(model.predict(x), layer(x))
    assert torch.backends.mha.get_fastpath_enabled()


def test_bert_exports_with_lengths_up_to_its_table_of_positions():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 32}
    config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    bert = transformers.BertModel(config).eval()

    def tokens(length):
        ids = torch.randint(50, (1, length))
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    model = exported(bert, tokens(4), tokens(7))
    request = tokens(31)
    torch.testing.assert_close(model.predict(request), dict(bert(**request)))
    with pytest.raises(tensorferry.InvalidInput):
        model.predict(tokens(33))


@pytest.mark.skipif(KEEPS_GUARDS, reason="this torch has the feature")
def test_an_aotinductor_package_is_refused_by_name(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt2", "w") as package:
        package.writestr("data/aotinductor/model/model.so", b"")
    with pytest.raises(tensorferry.Error, match=r"AOTInductor package needs torch 2\.9 or later"):
        tensorferry.load(tensorferry.TensorHandler, model=tmp_path / "model.pt2")


def test_a_users_program_gets_a_warning_where_it_may_have_lost_its_guards(capsys):
    exported(torch.export.export(nn.Linear(4, 2), (torch.ones(2, 4),)), torch.ones(2, 4))
    assert ("Dim.AUTO" in capsys.readouterr().err) is ((2, 5) <= RUNNING < (2, 9))
