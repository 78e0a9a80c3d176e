"""A real nginx on loopback, serving one folder with WebDAV."""

import os
import signal
import socket
import subprocess
import time

CONFIGURATION = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    log_format short '$request_method $uri $status';
    access_log access.log short;
    client_body_temp_path body;
    proxy_temp_path body; fastcgi_temp_path body; uwsgi_temp_path body; scgi_temp_path body;
    server {{
        listen 127.0.0.1:{port} {listen};
        root data;
        dav_methods PUT;
        create_full_put_path on;
        client_max_body_size 0;
        {extra}
    }}
}}
"""


class Nginx:
    def __init__(self, program, folder):
        self.program, self.folder, self.process = program, folder, None
        self.data = folder / "data/team"
        self.data.mkdir(parents=True)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}/team"

    def start(self, extra="", listen=""):
        self.kill()
        user = "user root;" if os.getuid() == 0 else ""
        (self.folder / "nginx.conf").write_text(user + CONFIGURATION.format(port=self.port, extra=extra, listen=listen))
        (self.folder / "access.log").write_text("")
        self.process = subprocess.Popen([self.program, "-p", self.folder, "-c", "nginx.conf", "-e", "error.log"])
        while self.process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return self
            time.sleep(0.01)
        raise RuntimeError((self.folder / "error.log").read_text())

    def kill(self):
        if self.process:
            self.process.send_signal(signal.SIGKILL)
            self.process.wait()

    def requests(self):
        return [line.split() for line in (self.folder / "access.log").read_text().splitlines()]
