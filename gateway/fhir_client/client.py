"""The client for the hospital's FHIR server. Its credentials go to that server and nowhere else."""

import logging
import re
import time
from collections.abc import Iterator, Mapping
from email.utils import parsedate_to_datetime
from typing import Any, Self

import httpx
import msgspec
from pydantic import Field, FilePath, HttpUrl, SecretStr, model_validator

from gateway.formats.fhir.terms import FHIR_JSON, ID, Json
from gateway.runtime.outbound import Unavailable, client_tls
from gateway.settings import Section
from ml.errors import IsopterError

# httpx logs each URL, and a search's URL holds a patient's number.
logging.getLogger("httpx").setLevel(logging.WARNING)

_REFERENCE = re.compile(rf"([A-Z][A-Za-z]+/(?!\.+(?:/|$)){ID})(/_history/{ID})?")


class ServerSettings(Section):
    fhir_url: HttpUrl | None = None
    fhir_token: SecretStr | None = None
    # SMART Backend Services.
    fhir_client_id: str | None = None
    fhir_private_key: FilePath | None = None
    fhir_key_id: str | None = None
    fhir_token_url: HttpUrl | None = None
    fhir_scope: str = "system/*.cruds"

    fhir_ca_file: FilePath | None = None
    fhir_client_certificate: FilePath | None = None  # PEM, with its key
    # Short, so that work resumes within 30 s of a hung server's return.
    fhir_timeout_seconds: float = Field(default=15, gt=0, le=60)

    @model_validator(mode="after")
    def _one_way_to_sign_in(self) -> Self:
        smart = self.fhir_client_id, self.fhir_private_key, self.fhir_key_id
        if any(smart) and not all(smart):
            raise ValueError("SMART needs ISOPTER_FHIR_CLIENT_ID, _PRIVATE_KEY and _KEY_ID together")
        if any(smart) and self.fhir_token:
            raise ValueError("set ISOPTER_FHIR_TOKEN or ISOPTER_FHIR_CLIENT_ID, not both")
        return self


class Refused(IsopterError):
    """The server refused this request. The text quotes its answer, so it is never logged."""

    def __init__(self, status: int, outcome: Json) -> None:
        issues = [issue for issue in outcome.get("issue", []) if issue.get("severity") in ("error", "fatal")]
        causes = [issue.get("diagnostics") or issue.get("details", {}).get("text", "") for issue in issues]
        super().__init__(f"the FHIR server answered {status}: {'; '.join(causes)[:500] or 'no cause given'}")
        self.status = status


class Client:
    """Safe to share between threads."""

    def __init__(self, settings: ServerSettings) -> None:
        if settings.fhir_url is None:
            raise IsopterError("set ISOPTER_FHIR_URL to the base URL of the hospital's FHIR server")
        self._base = httpx.URL(str(settings.fhir_url).rstrip("/"))
        self.url = str(self._base.copy_with(userinfo=b""))
        self._http = httpx.Client(
            verify=client_tls(settings.fhir_ca_file, settings.fhir_client_certificate),
            timeout=httpx.Timeout(settings.fhir_timeout_seconds, connect=5),
            follow_redirects=False,
            # A proxy would see the token of a plain HTTP request.
            trust_env=self._base.scheme == "https",
            headers={"Accept": FHIR_JSON, "Cache-Control": "no-cache"},  # HAPI reuses a search for 60 s
        )
        self._auth: httpx.Auth | None = None
        if settings.fhir_client_id:
            from gateway.fhir_client.smart import BackendServices

            self._auth = BackendServices(settings, self._base)
        elif settings.fhir_token:
            self._http.headers["Authorization"] = f"Bearer {settings.fhir_token.get_secret_value().strip()}"

    def close(self) -> None:
        self._http.close()

    def request(
        self,
        method: str,
        path: str = "",
        params: Mapping[str, Any] | None = None,
        resource: Json | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Json:
        """`path` is relative to the server's base, and may have a query."""
        url = f"{self._base}/{path}" if path and not path.startswith("?") else f"{self._base}{path}"
        try:
            reply = self._http.request(
                method,
                url,
                params=params,
                content=(resource and msgspec.json.encode(resource)) or None,
                headers={**({"Content-Type": FHIR_JSON} if resource else {}), **(headers or {})},
                auth=self._auth,
            )
        except httpx.RequestError as error:
            # This is logged, and a protocol error quotes the bytes at fault: a token, or a patient's data.
            cause = type(error).__name__ + (f": {error}" if isinstance(error, httpx.NetworkError) else "")
            raise Unavailable(f"cannot reach the FHIR server ({cause})") from None
        return _answer(reply)

    def read(self, reference: str) -> Json:
        match = _REFERENCE.fullmatch(reference.removeprefix(f"{self.url}/"))
        if match is None:
            raise IsopterError("a reference points outside the configured FHIR server")
        return self.request("GET", match[1])

    def search(self, kind: str, params: Mapping[str, Any]) -> Iterator[Json]:
        """Each page of a search, as a Bundle."""
        page = self.request("GET", kind, params)
        while True:
            yield page
            links = [link["url"] for link in page.get("link", []) if link.get("relation") == "next"]
            if not links:
                return
            # Behind a proxy the link may name another host. Only its query and last step are believed.
            link = httpx.URL(links[0])
            step = next((s for s in (kind, "_page") if link.path.rstrip("/").endswith(f"/{s}")), "")
            page = self.request("GET", f"{step}?{link.query.decode()}")


def _answer(reply: httpx.Response) -> Json:
    status = reply.status_code
    if reply.is_redirect:
        raise Unavailable("the FHIR server redirects: set ISOPTER_FHIR_URL to its real address", None, status)
    if status in (401, 403):
        raise Unavailable(f"the FHIR server refuses Isopter's credentials ({status})", None, status)
    if status in (408, 429) or status >= 500:
        raise Unavailable(f"the FHIR server answered {status}", retry_after(reply), status)
    try:
        body = msgspec.json.decode(reply.content, type=dict[str, Any]) if reply.content else {}
    except msgspec.DecodeError:
        body = {}
    if "resourceType" not in body and (reply.content or reply.is_error):
        raise Unavailable(f"ISOPTER_FHIR_URL answered {status} with something other than FHIR", None, status)
    if reply.is_error:
        raise Refused(status, body)
    return body


def retry_after(reply: httpx.Response) -> float | None:
    """Seconds to wait. The header is a number of seconds or a date."""
    value = reply.headers.get("Retry-After", "")
    try:
        wait = int(value) if value.isdigit() else parsedate_to_datetime(value).timestamp() - time.time()
    except ValueError:
        return None
    return max(0.0, wait)
