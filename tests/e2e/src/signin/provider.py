"""Runs oidc-provider-mock with TLS. Usage: provider.py HOST PORT, where server.pem and its key are.

It adds a check of PKCE and of the client's secret, and routes that sign any claims and that
replace the key.
"""

import sys

import flask
import oidc_provider_mock
from authlib.jose import RSAKey, jwt
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from oidc_provider_mock._storage import storage
from werkzeug.serving import run_simple

app = oidc_provider_mock.app(require_nonce=True)
challenges: list[str] = []


@app.before_request
def check_client() -> tuple[dict[str, str], int] | None:
    request = flask.request
    if request.path == "/oauth2/authorize" and request.args["code_challenge_method"] == "S256":
        challenges.append(request.args["code_challenge"])
    if request.path == "/oauth2/token":
        if not request.authorization or request.authorization.password != "client-secret":
            return {"error": "invalid_client"}, 401
        if create_s256_code_challenge(request.form["code_verifier"]) not in challenges:
            return {"error": "invalid_grant"}, 400
    return None


@app.post("/sign")
def sign() -> bytes:
    algorithm = flask.request.args.get("alg", "RS256")
    key = b"client-secret" if algorithm == "HS256" else storage.jwk
    header = {"alg": algorithm, "kid": storage.jwk.thumbprint()}
    return bytes(jwt.encode(header, flask.request.get_json(), key))


@app.post("/rotate")
def rotate() -> str:
    storage.jwk = RSAKey.generate_key(is_private=True)
    return ""


run_simple(sys.argv[1], int(sys.argv[2]), app, ssl_context=("server.pem", "server.key"))
