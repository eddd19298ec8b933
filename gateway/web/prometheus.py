"""The page that Prometheus scrapes."""

from fastapi import APIRouter, Depends, Response
from prometheus_client import CONTENT_TYPE_LATEST

from gateway.monitoring import metrics
from gateway.web.auth.access import require
from gateway.web.context import Context

router = APIRouter()


@router.get("/metrics", dependencies=[Depends(require(None))])
def scrape(gateway: Context) -> Response:
    return Response(metrics.exposition(gateway.db, gateway.settings), media_type=CONTENT_TYPE_LATEST)
