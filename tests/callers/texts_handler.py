"""Gives back a list of texts, and records metrics, some with unwise names."""

from ts.metrics.dimension import Dimension

import tensorferry


class Texts(tensorferry.TensorHandler):
    inputs = {"texts": tensorferry.Spec(list), "top": tensorferry.Spec(int, optional=True)}

    def load(self, model_dir):
        return None

    def examples(self):
        return [{"texts": ["A ferry crosses."]}]

    def forward(self, texts, top=None):
        if texts == ["fail"]:
            raise tensorferry.InvalidInput("not this one")
        if texts == ["measure"]:
            metrics = self.context.metrics
            metrics.add_counter("CupsPoured", 2, dimensions=[Dimension("TeaKind", 'a,"b"')])
            metrics.add_counter("tensorferry_workers", 9)
            metrics.add_counter("pots.full", 1)
            metrics.add_size("pots-full", 5)
        return {"texts": texts, "count": len(texts)}
