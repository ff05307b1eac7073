"""An OTLP receiver on loopback, made of opentelemetry-proto's own service and messages."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from tests.served.helpers import eventually


class Collector(service.TraceServiceServicer):
    def __init__(self, http_port=0):
        self.exports = []
        collector = self

        class Route(BaseHTTPRequestHandler):
            def do_POST(self):
                assert self.path == "/v1/traces"
                body = self.rfile.read(int(self.headers["content-length"]))
                collector.Export(messages.ExportTraceServiceRequest.FromString(body), None)
                self.send_response(200)
                self.send_header("content-length", "0")
                self.end_headers()

            def log_message(self, *arguments):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", http_port), Route)
        threading.Thread(target=self._http.serve_forever, daemon=True).start()
        self.http_endpoint = f"http://127.0.0.1:{self._http.server_port}"
        self._grpc = grpc.server(ThreadPoolExecutor(1))
        service.add_TraceServiceServicer_to_server(self, self._grpc)
        self.grpc_endpoint = f"http://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        self._grpc.start()

    def Export(self, request, context):
        self.exports.append(request)
        return messages.ExportTraceServiceResponse()

    def close(self):
        self._http.shutdown()
        self._http.server_close()
        self._grpc.stop(None)

    def spans(self):
        resources = (each for export in list(self.exports) for each in export.resource_spans)
        return [span for each in resources for scope in each.scope_spans for span in scope.spans]

    def call(self, request_id):
        """A call's own span, and its children by name. The call's span is sent last."""

        def found():
            return [s for s in self.spans() if attributes(s).get("request_id") == request_id]

        [call] = eventually(found)
        return call, {s.name: s for s in self.spans() if s.parent_span_id == call.span_id}


def attributes(owner):
    return {
        each.key.removeprefix("tensorferry."): getattr(each.value, each.value.WhichOneof("value"))
        for each in owner.attributes
    }
