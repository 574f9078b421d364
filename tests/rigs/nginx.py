"""An nginx of the test's own that serves a folder over HTTPS on loopback."""

import os
import shutil
import subprocess
from typing import NamedTuple

from rigs.broker import free_port, listens
from rigs.waiting import until


class Request(NamedTuple):
    status: int
    sent_bytes: int
    range: str


class Nginx:
    def __init__(self, folder):
        self.folder, self.root, self.port = folder, folder / "www", free_port()
        self.ca_file, self.url = folder / "cert.pem", f"https://127.0.0.1:{self.port}"
        self.root.mkdir(parents=True)
        certificate = (
            "req -x509 -newkey ed25519 -nodes -subj /CN=mirror -keyout key.pem -out cert.pem"
        )
        subprocess.run(
            ["openssl", *certificate.split(), "-addext", "subjectAltName=IP:127.0.0.1"],
            cwd=folder,
            check=True,
            capture_output=True,
        )
        self.process = None

    def start(self, extra=""):
        """`extra` are directives for the server, such as limit_rate."""
        spool = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (self.folder / "nginx.conf").write_text(
            f"""daemon off; master_process off; pid nginx.pid; events {{}}
            http {{
                {" ".join(f"{kind}_temp_path spool;" for kind in spool)}
                log_format sizes '$status $body_bytes_sent $http_range';
                access_log requests sizes;
                server {{
                    listen 127.0.0.1:{self.port} ssl; root www; {extra}
                    ssl_protocols TLSv1.3; ssl_certificate cert.pem; ssl_certificate_key key.pem;
                }}
            }}"""
        )
        program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
        assert program, "nginx is not installed: run scripts/test"
        self.process = subprocess.Popen(
            [program, "-p", self.folder, "-c", "nginx.conf", "-e", "log"]
        )
        until(lambda: self.process.poll() is not None or listens(self.port))
        assert self.process.poll() is None, (self.folder / "log").read_text()

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def requests(self):
        lines = (line.split() for line in (self.folder / "requests").read_text().splitlines())
        return [Request(int(status), int(size), span) for status, size, span in lines]
