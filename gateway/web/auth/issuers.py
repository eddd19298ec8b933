"""Which other systems may sign tokens: an OIDC or SMART authorization server, and CDS Hooks clients."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import FilePath, HttpUrl, model_validator

from gateway.settings import Section
from gateway.store.tokens import Scope
from ml.errors import IsopterError

Claims = dict[str, Any]


class IssuerSettings(Section):
    oidc_issuer: str | None = None
    oidc_audience: str | None = None
    oidc_keys: str | None = None  # a JWK Set's URL or file; found from the issuer if unset
    oidc_roles: Mapping[str, Scope] = {}  # a value in the claim "roles" or "groups" -> what it grants
    oidc_ca_file: FilePath | None = None
    cds_clients: Mapping[str, str] = {}  # a client's "iss" -> its JWK Set's URL or file
    public_url: HttpUrl | None = None

    @model_validator(mode="after")
    def _audience_is_known(self) -> Self:
        if bool(self.oidc_issuer) != bool(self.oidc_audience):
            raise ValueError("set ISOPTER_OIDC_ISSUER and ISOPTER_OIDC_AUDIENCE together")
        if self.cds_clients and not self.public_url:
            raise ValueError("ISOPTER_CDS_CLIENTS needs ISOPTER_PUBLIC_URL, the address that they call")
        return self


class KeysUnavailable(IsopterError):
    """An issuer's public keys cannot be had."""


class TokenRefused(IsopterError):
    """A token that names a trusted issuer fails its checks."""
