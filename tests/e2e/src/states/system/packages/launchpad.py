"""A proxy on loopback that itself answers every https request, as Launchpad's two hosts would."""

import json
import socket
import ssl
from pathlib import Path

KEY = "/devel/~team/+archive/ubuntu/tools?ws.op=getSigningKeyData"
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("/tmp/tls.crt", "/tmp/tls.key")
server = socket.create_server(("127.0.0.1", 8000))
Path("/tmp/listening").touch()
while True:
    plain, _ = server.accept()
    plain.recv(4096)
    plain.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
    with context.wrap_socket(plain, server_side=True) as client:
        path = client.recv(4096).decode().split(" ")[1]
        file = Path("/tmp/web" + path)
        status, body = b"200 OK", b""
        if path == KEY:
            body = json.dumps(Path("/tmp/salt/key.asc").read_text()).encode()
        elif file.is_file():
            body = file.read_bytes()
        else:
            status = b"404 Not Found"
        head = b"HTTP/1.1 %s\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
        client.sendall(head % (status, len(body)) + body)
