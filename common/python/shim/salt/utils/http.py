"""HTTP requests. They are sent from Python, since the master has no `http.query` of its own."""

from __future__ import annotations

import base64
import json
import ssl
from collections.abc import Iterable, Mapping
from email.message import Message
from http.client import HTTPException
from typing import Any
from urllib import request
from urllib.error import HTTPError
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from brine_worker import host

from salt._package import lacks
from salt.exceptions import SaltInvocationError
from salt.utils.stringutils import to_bytes

_MAX_BODY = 64 << 20
_UNSUPPORTED = """cookies data_render decode_out formdata handle header_callback header_file
    header_render headers_out persist_session stream streaming_callback test text_out"""


class _Redirects(request.HTTPRedirectHandler):
    """Sends the headers, which may hold secrets, only to the site that was asked for."""

    max_redirections = 5

    def http_error_308(self, *args: Any) -> Any:
        return self.http_error_307(*args)

    def redirect_request(
        self, req: request.Request, fp: Any, code: int, msg: str, headers: Any, newurl: str
    ) -> request.Request | None:
        method, data = req.get_method(), req.data
        if (code == 303 and method != "HEAD") or (code < 303 and method == "POST"):
            method, data = "GET", None
        is_same_site = urlsplit(newurl)[:2] == urlsplit(req.full_url)[:2]
        if data and not is_same_site:
            return None
        return request.Request(newurl, data, req.headers if is_same_site else {}, method=method)


class _Headers(dict):  # type: ignore[type-arg]
    """Finds a name in any case."""

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(name.title())

    def __contains__(self, name: object) -> bool:
        return super().__contains__(str(name).title())

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name.title(), default)


def query(
    url: str,
    method: str = "GET",
    params: Any = None,
    data: Any = None,
    data_file: str | None = None,
    header_dict: Mapping[str, str] | None = None,
    header_list: Iterable[str] | None = None,
    *,
    username: str | None = None,
    password: str | None = None,
    auth: tuple[str, str] | None = None,
    decode: bool = False,
    decode_type: str = "auto",
    decode_body: bool = True,
    status: bool = False,
    headers: bool = False,
    text: bool = False,
    opts: Mapping[str, Any] | None = None,
    agent: str = "Brine",
    raise_error: bool = True,
    **options: Any,
) -> dict[str, Any]:
    """Returns `body` and the parts that are asked for. With no answer, or one that is not a
    success, it returns `error`. It also takes `verify_ssl`, `ca_bundle` and `cert`."""
    for name in filter(options.get, _UNSUPPORTED.split()):
        raise SaltInvocationError(lacks(f"argument `{name}` in http.query"))
    settings = dict(host.opts() if opts is None else opts)
    settings.update({name: value for name, value in options.items() if value is not None})

    parts = urlsplit(url)
    if parts.scheme not in ("http", "https"):
        raise ValueError("http.query needs an http or https URL")
    if params:
        added = params.items() if isinstance(params, Mapping) else params
        parts = parts._replace(query=urlencode([*parse_qsl(parts.query, True), *added]))
    sent = {"User-Agent": agent, **(header_dict or {})}
    for name, colon, value in (line.partition(":") for line in header_list or ()):
        sent.update({name.strip(): value.strip()} if colon else {})
    if parts.username is not None:
        auth = unquote(parts.username), unquote(parts.password or "")
    if auth or username:
        login = ":".join(auth or (username or "", password or ""))
        sent["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    for name, value in sent.items():
        # Python's own error would quote the value.
        if {"\r", "\n"} & set(str(value)):
            raise ValueError(f"the header {name} has a line break")
    if data_file is not None:
        with open(data_file, "rb") as file:
            data = file.read()
    if data is not None:
        data = to_bytes(urlencode(data) if isinstance(data, Mapping) else data)
    url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl().replace(" ", "%20")

    try:
        response, raw = _send(request.Request(url, data, sent, method=method), settings)
    except (OSError, HTTPException) as error:
        return {"error": str(getattr(error, "reason", error)), **({"status": 0} if status else {})}
    received: Message = response.headers
    body = raw.decode(received.get_content_charset("utf-8")) if decode_body else raw
    result: dict[str, Any] = {"body": body}
    if raise_error and isinstance(response, HTTPError):
        return {**result, "status": response.code, "error": f"HTTP {response.code}: {response.msg}"}
    if status:
        result["status"] = response.getcode()
    if headers:
        result["headers"] = _Headers(
            {it.title(): ",".join(received.get_all(it, [])) for it in received}
        )
    if decode:
        result.update(_decoded(body, decode_type, received.get("Content-Type", "json")))
    return {**result, "text": body} if text else result


def _send(message: request.Request, settings: Mapping[str, Any]) -> tuple[Any, bytes]:
    context = ssl.create_default_context(cafile=settings.get("ca_bundle") or None)
    if settings.get("verify_ssl") is False:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if cert := settings.get("cert"):
        context.load_cert_chain(*([cert] if isinstance(cert, str) else cert))
    opener = request.OpenerDirector()
    for handler in (
        request.ProxyHandler(_proxies(urlsplit(message.full_url).hostname, settings)),
        request.HTTPHandler(),
        request.HTTPSHandler(context=context),
        request.UnknownHandler(),
        request.HTTPDefaultErrorHandler(),
        request.HTTPErrorProcessor(),
        _Redirects(),
    ):
        opener.add_handler(handler)
    try:
        response = opener.open(message, timeout=settings.get("http_request_timeout") or 3600)
    except HTTPError as error:
        response = error
    with response:
        body = response.read(_MAX_BODY + 1)
        if len(body) > _MAX_BODY:
            raise OSError(f"the answer is larger than {_MAX_BODY >> 20} MiB")
        # Unlike a read with a size, this fails if the answer was cut short.
        return response, body + response.read()


def _proxies(hostname: str | None, settings: Mapping[str, Any]) -> dict[str, str]:
    if not settings.get("proxy_host") or hostname in (settings.get("no_proxy") or ()):
        return {}
    login = [quote(str(settings.get(f"proxy_{it}") or ""), "") for it in ("username", "password")]
    prefix = ":".join(login) + "@" if all(login) else ""
    url = f"http://{prefix}{settings['proxy_host']}:{settings.get('proxy_port')}"
    return {"http": url, "https": url}


def _decoded(body: str | bytes, kind: str, content_type: str) -> dict[str, Any]:
    if kind == "auto":
        kind = next((it for it in ("xml", "json", "yaml") if it in content_type), "plain")
    if kind == "json":
        return {"dict": json.loads(body)}
    if kind == "yaml":
        from salt.utils.yaml import safe_load

        return {"dict": safe_load(body)}
    if kind == "plain":
        return {"text": body}
    raise SaltInvocationError(lacks(f"decode_type `{kind}` in http.query"))
