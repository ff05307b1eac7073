"""No TensorHandler: it answers any bytes with their length, as JSON."""


def handle(requests, context):
    return requests and [{"length": len(request["data"].decode())} for request in requests]
