"""Knows nothing of tensorferry. It uses what TorchServe offers a handler, as its request says."""

import asyncio
import logging
import os
import sys
import time
from pathlib import Path

import torch
from ts.handler_utils.utils import send_intermediate_predict_response
from ts.torch_handler.base_handler import BaseHandler
from ts.utils.util import PredictionException


class Stock(BaseHandler):
    def initialize(self, context):
        super().initialize(context)
        self.loop = asyncio.get_event_loop()
        logging.info("the stock handler has loaded")

    def handle(self, data, context):
        self.context = context
        [fields] = data
        action = context.get_request_header(0, "X-Action") or fields.pop("action").decode()
        return [getattr(self, f"do_{action}")(fields)]

    def say(self, word):
        send_intermediate_predict_response([word], self.context.request_ids, "", 200, self.context)

    def do_model(self, fields):
        x = torch.frombuffer(fields["data"], dtype=torch.float32).view(1, 3, 32, 32)
        return self.inference(x).tolist()

    def do_fields(self, fields):
        types = self.context.get_all_request_header(0)
        return {name: [repr(value), types[name]] for name, value in sorted(fields.items())}

    def do_context(self, _):
        context = self.context
        return {
            "headers": [context.get_request_header(0, name) for name in ("url_path", "explain")],
            "model": [context.model_name, context.manifest["model"]["modelVersion"]],
            "properties": [context.system_properties[key] for key in ("batch_size", "gpu_id")],
            "is_in_its_folder": Path("MAR-INF").is_dir(),
        }

    def do_path(self, _):
        return sys.path

    def do_pid(self, _):
        return os.getpid()

    def do_zeros(self, fields):
        return bytes(int(fields["size"]))

    def do_measure(self, _):
        self.context.metrics.add_counter("Cups", 2)
        self.context.metrics.add_time("BrewTime", 180)
        return "measured"

    def do_nothing(self, _):
        self.context.set_response_status(204, "No Content", 0)
        return "unwanted"

    def do_own_origin(self, _):
        self.context.set_response_header(0, "Access-Control-Allow-Origin", "https://tea.example")
        return "welcome"

    def do_odd_header(self, _):
        self.context.set_response_header(0, "X-Cups", 2)
        return "unsent"

    def do_odd_stream(self, fields):
        self.context.set_response_status(200, "très bien", 0)
        self.context.set_response_content_type(0, "text/thé")
        return self.do_stream(fields)

    def do_endless(self, _):
        while True:
            self.say("more ")
            time.sleep(0.02)

    def do_broken_stream(self, _):
        self.say("one ")
        raise ValueError("no more")

    def do_tensor(self, _):
        return torch.arange(3)

    def do_teapot(self, _):
        self.context.set_response_status(418, "Teapot", 0)
        self.context.set_response_content_type(0, "text/x-tea")
        self.context.set_response_header(0, "X-Leaf", "green")
        self.context.set_response_header(0, "X-Name", "茶")
        return "short and stout"

    def do_stream(self, _):
        self.say("one ")
        self.say("two ")
        return "three"

    def do_refuse(self, fields):
        raise PredictionException("not\ttoday", int(fields["code"]))

    def do_raise(self, _):
        raise ValueError("a secret")

    def do_unsendable(self, _):
        return {1}

    def do_exit(self, fields):
        Path(fields["mark"].decode()).touch()
        time.sleep(1)
        sys.exit(1)
