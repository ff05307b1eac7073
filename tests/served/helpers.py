import time
import urllib.error
import urllib.request


def http(url, token, body=None, content_type="application/octet-stream", method=None, **headers):
    """(status, headers, body)"""
    headers |= {"Authorization": f"Bearer {token}", "Content-Type": content_type}
    request = urllib.request.Request(url, body, headers, method=method)
    try:
        reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, None, 30)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, reply.headers, reply.read()


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()
