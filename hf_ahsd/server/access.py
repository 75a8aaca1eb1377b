"""Who may call the server, and which callers may share what it remembers."""

import hashlib
import ipaddress
import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.requests import Request

from hf_ahsd.server.protocol import ApiError, Body

_HOST_AND_PORT = re.compile(r"(?:\[(?P<ipv6>[^]]+)]|(?P<name>[^:]+))(?::\d+)?")


@dataclass(frozen=True)
class Access:
    keys: Sequence[str] = ()
    #: Of the web pages that may call. "*" stands for all.
    origins: Sequence[str] = ()
    #: Whether a server without keys answers under any host name.
    is_public: bool = False

    def identify(self, request: Request) -> str:
        """The caller: its key, or without keys its address. Raises ApiError for a stranger."""
        if not self.keys:
            self._refuse_web_pages(request)
            return request.client.host if request.client else ""
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        for key in self.keys if scheme.lower() == "bearer" else ():
            if secrets.compare_digest(given.encode("latin-1"), key.encode()):
                return key
        raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")

    def _refuse_web_pages(self, request: Request) -> None:
        """Any site can have its visitor's browser call loopback, and only a key would stop it."""
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        is_local = _names_loopback(host)
        # A site can point its own name at 127.0.0.1, and is then of the same origin as we are.
        if not (is_local or self.is_public):
            message = (
                "Without --api-key or --no-api-key, the Host has to be localhost or its address."
            )
            raise ApiError(403, message, code="host_not_allowed")
        is_own = origin is None or (is_local and origin == f"http://{host}")
        if not (is_own or origin in self.origins or "*" in self.origins):
            message = "Web pages of this origin may not call. --allow-origin lets one in."
            raise ApiError(403, message, code="origin_not_allowed")
        # A browser sends the other types without asking the server first.
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if request.method == "POST" and media_type != "application/json":
            raise ApiError(415, "Send the header `Content-Type: application/json`.")


def cache_salt(caller: str, body: Body) -> str:
    """A request's own fields can narrow its caller's share of the cache, and never widen it."""
    parts = [caller, body.user, body.safety_identifier, body.prompt_cache_key, body.cache_salt]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def _names_loopback(host: str) -> bool:
    if (found := _HOST_AND_PORT.fullmatch(host.lower())) is None:
        return False
    return found["name"] == "localhost" or is_loopback(found["ipv6"] or found["name"])
