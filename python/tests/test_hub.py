"""Names on the Hugging Face Hub, through real huggingface_hub and a mock of its server."""

import hashlib
import json
import os
import subprocess
import sys
import threading
import unittest
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

from support import command, fixture_lines, imported, new_path

import gcnn

COMMIT = "1" * 40
SCRIPT = """
import json, sys, gcnn
for name in sys.argv[2:]:
    try:
        print(gcnn.load(name, device="cpu", precision="f32").score([sys.argv[1]])[0].logprob)
    except FileNotFoundError as error:
        print(json.dumps(str(error)))
"""


class Hub(BaseHTTPRequestHandler):
    """It has one repository, `someone/model`, with the server's `files`."""

    def do_GET(self):
        path, files = self.path.partition("?")[0], self.server.files
        name = path.rpartition("/")[2]
        self.server.asked.append(path)
        if "/someone/model/" not in f"{path}/":
            return self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if "/resolve/" in path:
            return self.answer(200, files[name], {"X-Repo-Commit": COMMIT, "ETag": digest(files[name])})
        tree = [{"type": "file", "path": name, "size": len(data), "oid": digest(data)} for name, data in files.items()]
        facts = tree if "/tree/" in path else {"id": "someone/model", "sha": COMMIT}
        self.answer(200, json.dumps(facts).encode(), {})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for header in {**headers, "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Names(unittest.TestCase):
    def test_a_name_is_downloaded_without_its_code_and_a_local_path_is_never_asked_for(self):
        command("export", imported(), "--to", "transformers", "--out", out := new_path())
        server = self.enterContext(HTTPServer(("127.0.0.1", 0), Hub))
        server.files, server.asked = {file.name: file.read_bytes() for file in out.iterdir()}, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.addCleanup(server.shutdown)

        settings = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        settings |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(new_path())}
        settings |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
        line = fixture_lines()[0]
        names = ["someone/model", "someone/model@v1", "someone/other", "out/mistyped", "./someone/model"]
        done = subprocess.run(
            [sys.executable, "-c", SCRIPT, line, *names], env=settings, cwd=out.parent, capture_output=True, text=True
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        *scores, absent, mistyped, local = map(json.loads, done.stdout.splitlines())
        self.assertEqual(scores, [gcnn.load(imported(), device="cpu", precision="f32").score([line])[0].logprob] * 2)
        self.assertIn("someone/other: no such folder, and the Hub", absent)
        self.assertNotIn("Hub", mistyped + local)
        self.assertIn("/api/models/someone/model/revision/v1", server.asked)
        downloaded = {path.rpartition("/")[2] for path in server.asked if "/resolve/" in path}
        self.assertEqual(downloaded, {"config.json", "vocabulary.json", "model.safetensors"})

    def test_without_the_library_the_error_names_it(self):
        with mock.patch.dict(sys.modules, huggingface_hub=None):
            self.assertRaisesRegex(FileNotFoundError, "no such folder.*huggingface_hub", gcnn.load, "someone/model")
