"""A stand-in for the Hugging Face hub on the loopback interface. It holds one repository."""

import contextlib
import hashlib
import http.server
import json
import threading
import urllib.parse

NAME = "owner/model"


class Hub(http.server.HTTPServer):
    """Serves files by name. By default it answers 404 for the listing, as some mirrors do."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.listings = 0  # How many have been asked for.
        self.main = None
        self.has_listing = False
        self.is_mirror = False  # A mirror's 404 has none of the hub's headers.
        self.headers = {}  # Added to every answer.
        self.failures = {}  # From (method, file) to the status and headers to answer with.
        self.down = False  # Drops every connection without an answer.
        self.requests = []
        self.after_request = lambda: None

    def commit(self, files):
        self.main = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[self.main] = files
        return self.main

    def listing(self, path):
        commit = next((commit for commit in self.commits if commit in path), self.main)
        files = self.commits[commit]
        if "/tree/" in path:
            entry = {"type": "file", "oid": "0" * 40}
            return [entry | {"path": name, "size": len(data)} for name, data in files.items()]
        return {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}

    def answer(self, method, path):
        self.listings += path.startswith("/api/")
        if self.has_listing and path.startswith(f"/api/models/{NAME}"):
            return 200, {}, json.dumps(self.listing(path)).encode()
        place = urllib.parse.unquote(path).removeprefix(f"/{NAME}/resolve/")
        revision, _, file = place.partition("/")
        commit = self.main if revision == "main" else revision
        if commit not in self.commits:
            return 404, {}, b""
        self.requests.append((method, file))
        if (method, file) in self.failures:
            return *self.failures[method, file], b""
        headers = {"X-Repo-Commit": commit}
        if (data := self.commits[commit].get(file)) is None:
            return 404, {} if self.is_mirror else headers | {"X-Error-Code": "EntryNotFound"}, b""
        return 200, headers | {"ETag": f'"{hashlib.sha1(data).hexdigest()}"'}, data


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.down:
            return
        status, headers, data = self.server.answer(self.command, self.path)
        self.server.after_request()
        self.send_response(status)
        for name, value in (headers | self.server.headers | {"Content-Length": len(data)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@contextlib.contextmanager
def serving():
    with Hub() as hub:
        thread = threading.Thread(target=hub.serve_forever, args=[0.01])
        thread.start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()
