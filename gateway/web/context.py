"""What a route can reach."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request

from gateway.ingest.intake import Intake
from gateway.settings import Settings
from gateway.store.database import Database
from gateway.web.auth.issuers import IssuerSettings

T = TypeVar("T")


@dataclass(frozen=True)
class Gateway:
    settings: Settings
    db: Database
    intake: Intake
    wake: Callable[[], None]  # tells the workers that there is work; safe from any thread, and never blocks
    _made: dict[object, Any] = field(default_factory=dict, init=False, repr=False)

    def once(self, make: Callable[["Gateway"], T]) -> T:
        """What routes keep between requests, made when it is first needed."""
        if make not in self._made:
            self._made[make] = make(self)
        made: T = self._made[make]
        return made


def gateway_of(request: Request) -> Gateway:
    gateway: Gateway = request.app.state.gateway
    return gateway


def public_base(request: Request) -> str:
    # Behind a proxy, a link built from the request would send the next page's token in the clear.
    public_url = gateway_of(request).settings.section(IssuerSettings).public_url
    return str(public_url or request.base_url).rstrip("/")


def fhir_base(request: Request) -> str:
    return f"{public_base(request)}/fhir"


async def _gateway(request: Request) -> Gateway:
    return gateway_of(request)


Context = Annotated[Gateway, Depends(_gateway)]
