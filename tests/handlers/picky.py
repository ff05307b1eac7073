"""A TensorHandler with the formats of counting.py, so its `preprocess` raises on a probe."""

import tensorferry


class Picky(tensorferry.TensorHandler):
    def load(self, model_dir):
        return lambda number: 2 * number

    def preprocess(self, data):
        return super().preprocess([{"data": tensorferry.encode(int(row["data"]))} for row in data])

    def postprocess(self, data):
        return [{"double": tensorferry.decode(body)} for body in super().postprocess(data)]
