"""Each hook leaves its mark, and fails if the request names it."""

import tensorferry


class Steps(tensorferry.TensorHandler):
    def load(self, model_dir):
        pass

    def prepare(self, value):
        return self.mark("prepare", value)

    def forward(self, steps):
        return self.mark("forward", steps)

    def finish(self, output, value):
        return {"output": self.mark("finish", output), "value": value}

    def mark(self, hook, steps):
        if f"fail in {hook}" in steps:
            raise ZeroDivisionError(hook)
        return [*steps, hook]
