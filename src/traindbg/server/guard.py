"""Who may ask: the checks that every request and socket passes, and the headers that every answer gets."""

from __future__ import annotations

import ipaddress
import secrets
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'self'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
}
_POLICY_VIOLATION = 1008


class HostGuard:
    """Refuses other sites' pages, and names that an attacker could have pointed at this machine."""

    def __init__(self, app: ASGIApp, allowed: Collection[str]) -> None:
        self._app = app
        self._allowed = {host_name(name) for name in allowed} - {""}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers.setdefault("Cache-Control", "no-cache")
            await send(message)

        objection = self._objection(HTTPConnection(scope))
        await (_refusal(scope, 403, objection) if objection else self._app)(scope, receive, send_with_headers)

    def _objection(self, request: HTTPConnection) -> str | None:
        # The port is not compared with ours: an SSH tunnel may use any.
        host = request.headers.get("host", "")
        name = host_name(host)
        if not (name == "localhost" or _is_address(name) or name in self._allowed):
            return f"The host {name!r} is not allowed. If it is your proxy, start `traindbg ui` with --allow-host."
        origin = request.headers.get("origin")
        own = (host, request.headers.get("x-forwarded-host"))
        if origin and origin.partition("://")[2] not in filter(None, own) and host_name(origin) not in self._allowed:
            return f"Pages of {origin} are not allowed. If it is your proxy, start `traindbg ui` with --allow-host."
        return None


class TokenGuard:
    """The token is never a cookie, which every other port of the host would be sent too."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HTTPConnection(scope)
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        # The pages use a header of their own, as a proxy may want `Authorization`. A socket or a download can set none.
        offered = (
            bearer.strip() if scheme.lower() == "bearer" else "",
            request.headers.get("x-traindbg-token", ""),
            request.query_params.get("token", ""),
        )
        is_known = any(secrets.compare_digest(each.encode(), self._token) for each in offered)
        app = self._app if is_known else _refusal(scope, 401, "The token is missing or wrong.")
        await app(scope, receive, send)


def host_name(address: str) -> str:
    """Of `name`, `name:port` or a whole URL, in lower case. Empty if there is none."""
    try:
        return urlsplit(address.strip() if "://" in address else f"//{address.strip()}").hostname or ""
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _refusal(scope: Scope, status: int, reason: str) -> ASGIApp:
    return (
        WebSocketClose(_POLICY_VIOLATION) if scope["type"] == "websocket" else JSONResponse({"error": reason}, status)
    )
