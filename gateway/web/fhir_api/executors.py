"""Where the API's queries run, so that a quick one waits neither behind a scan nor for a thread."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from gateway.web.fhir_api.providers.base import Found, Provider
from gateway.web.fhir_api.query import Site

T = TypeVar("T")

# More threads would only contend for the GIL.
_LOOKUPS, _SCANS = ThreadPoolExecutor(4, "fhir-lookup"), ThreadPoolExecutor(2, "fhir-scan")
_gathering: dict[object, tuple[set[str], asyncio.Task[dict[str, Found]]]] = {}


async def scan(answer: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_SCANS, answer)


async def look_up(site: Site, provider: Provider, answer: Callable[[], T]) -> T:
    """For a read, or a search that names its patients."""
    if provider.quick and site.db.is_sqlite:
        # No writer blocks it, and it takes less time than handing it to a thread does.
        return answer()
    return await asyncio.get_running_loop().run_in_executor(_LOOKUPS, answer)


async def read(site: Site, provider: Provider, id: str) -> Found | None:
    """The reads that are ready in one turn of the loop share one query."""
    group = asyncio.get_running_loop(), site.db, provider

    async def read_all() -> dict[str, Found]:
        ids = sorted(_gathering.pop(group)[0])
        every = await look_up(site, provider, lambda: provider.read_many(site, ids))
        return {found.resource["id"]: found for found in every}

    if group not in _gathering:
        _gathering[group] = set(), asyncio.create_task(read_all())
    wanted, reading = _gathering[group]
    wanted.add(id)
    return (await asyncio.shield(reading)).get(id)
