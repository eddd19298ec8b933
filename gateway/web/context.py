"""What a route can reach."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from gateway.intake import Intake
from gateway.settings import Settings
from gateway.store.database import Database


@dataclass(frozen=True)
class Gateway:
    settings: Settings
    db: Database
    intake: Intake
    wake: Callable[[], None]  # tells the workers that there is work; safe from any thread, and never blocks


async def _gateway(request: Request) -> Gateway:
    gateway: Gateway = request.app.state.gateway
    return gateway


Context = Annotated[Gateway, Depends(_gateway)]
