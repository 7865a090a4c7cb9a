"""What our salt package does beyond agreeing with Salt, which salt_calls.py checks."""

import fcntl
import http.server
import subprocess
import sys
import tempfile
import threading
import unittest

import salt.utils
from salt.exceptions import SaltInvocationError


class Imports(unittest.TestCase):
    def test_a_submodule_is_imported_only_when_it_is_used(self):
        script = """import sys, salt.utils.files
assert not {"salt.utils.path", "shutil", "tempfile", "inspect"} & {*sys.modules}
print(salt.utils.path.which("/bin/sh"))"""
        printed = subprocess.check_output([sys.executable, "-BSc", script], text=True)
        self.assertEqual(printed, "/bin/sh\n")

    def test_a_missing_name_is_given_with_the_way_out(self):
        for name in ("salt.none", "salt.utils.none", "salt.utils.decorators.path.none"):
            with self.assertRaisesRegex(AttributeError, f"has no {name}: install Salt"):
                eval(name)

    def test_names_of_older_salts_work(self):
        from salt.ext import six
        from salt.ext.six.moves.urllib.parse import urlparse

        self.assertEqual(urlparse("http://a/b").path, "/b")
        self.assertEqual(list(six.iteritems({1: 2})), [(1, 2)])
        self.assertEqual(six.ensure_str(b"a"), "a")
        for old, new in salt.utils._MOVED.items():
            self.assertIs(getattr(salt.utils, old), eval(new))


class Files(unittest.TestCase):
    def test_a_writer_holds_the_lock_alone(self):
        with tempfile.NamedTemporaryFile() as other:
            with salt.utils.files.flopen(other.name, mode="r+"):
                self.assertRaises(
                    BlockingIOError, fcntl.flock, other, fcntl.LOCK_SH | fcntl.LOCK_NB
                )
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)


class Handler(http.server.BaseHTTPRequestHandler):
    """Redirects to the URL after `?`, or else answers with the secrets that it got."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, _, location = self.path.partition("?")
        body = f"{self.headers['X-Token']} {self.headers['Authorization']}".encode()
        self.send_response(307 if location else 200)
        self.send_header("Location", location)
        self.send_header("Content-Length", str(len(body) + (path == "/short")))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


class Http(unittest.TestCase):
    def site(self):
        server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        self.addCleanup(server.server_close)
        self.addCleanup(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}/"

    def query(self, url, token="t", **options):
        secrets = {"header_dict": {"X-Token": token}, "username": "u", "password": "p"}
        return salt.utils.http.query(url, opts={}, **secrets, **options)

    def test_secrets_go_only_to_the_site_that_was_asked_for(self):
        first, second = self.site(), self.site()
        self.assertEqual(self.query(f"{first}?{first}"), {"body": "t Basic dTpw"})
        self.assertEqual(self.query(f"{first}?{second}"), {"body": "None None"})
        self.assertEqual(self.query(f"{first}?{second}", method="POST", data="d")["status"], 307)
        with self.assertRaisesRegex(ValueError, "^the header X-Token has a line break$"):
            self.query(first, token="t\n")

    def test_a_partial_answer_and_an_unsupported_argument_are_errors(self):
        self.assertEqual(list(self.query(self.site() + "short")), ["error"])
        with self.assertRaisesRegex(SaltInvocationError, "`stream`"):
            self.query(self.site(), stream=True)
