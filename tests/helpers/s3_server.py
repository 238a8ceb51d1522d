"""An S3 server on loopback, which can imitate services that lack a feature."""

import threading
from contextlib import contextmanager

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug import Request, Response
from werkzeug.serving import make_server

SECRET = "hunter2-not-a-real-secret"


class S3Application:
    """Wraps moto's WSGI application. `limitation` makes it respond like a service or policy that lacks a feature."""

    def __init__(self):
        self.application = DomainDispatcherApplication(create_backend_app)
        self.lock = threading.Lock()  # moto's own writes are not atomic
        self.limitation = None

    def __call__(self, environ, start_response):
        if self.limitation == "ignores conditions":
            environ.pop("HTTP_IF_NONE_MATCH", None)
        application = self.application
        if self.limitation == "rejects conditions" and "HTTP_IF_NONE_MATCH" in environ:
            Request(environ).get_data()
            application = Response("<Error><Code>NotImplemented</Code></Error>", 501)
        if self.limitation == "denies deletion" and environ["REQUEST_METHOD"] == "DELETE":
            application = Response("<Error><Code>AccessDenied</Code></Error>", 403)
        with self.lock:
            return list(application(environ, start_response))


@contextmanager
def start_s3_server():
    """Yield a running server, whose `app` is an `S3Application`."""
    server = make_server("127.0.0.1", 0, S3Application(), threaded=True)
    threading.Thread(target=server.serve_forever).start()
    try:
        yield server
    finally:
        server.shutdown()
