"""Takes token ids and a mask, as a language model does. A pass is slow, however many share it."""

import time

import torch

import tensorferry

VOCABULARY = 7


class Tokens(tensorferry.TensorHandler):
    inputs = {
        "ids": tensorferry.Spec(torch.int64, ("batch", "length")),
        "mask": tensorferry.Spec(torch.int64, ("batch", "length")),
    }

    def load(self, model_dir):
        torch.manual_seed(0)
        return torch.nn.Embedding(VOCABULARY, 2)

    def forward(self, ids, mask):
        time.sleep(0.01)
        return (self.model(ids) * mask[..., None]).sum(1)
