"""Takes a file, and says what reached it."""

import hashlib

import tensorferry


class Photo(tensorferry.TensorHandler):
    inputs = {
        "image": tensorferry.Spec(bytes),
        "top": tensorferry.Spec(int, optional=True),
        "others": tensorferry.Spec(list, optional=True),
    }

    def load(self, model_dir):
        return None

    def forward(self, image, top=None, others=()):
        digests = [hashlib.sha256(file).hexdigest() for file in (image, *others)]
        return {"digests": digests, "top": top}

    def examples(self):
        yield {"image": b"a", "others": [b"b"]}
