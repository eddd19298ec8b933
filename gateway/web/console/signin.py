"""Signing in with a token, or with the one-time link that the demo prints."""

import re
from typing import Annotated

from fastapi import APIRouter, Depends, Form, HTTPException, Request, Response

from gateway.web.auth import access
from gateway.web.console import replies

router = APIRouter()


def _onward(target: str) -> Response:
    """Only ever to a page of the console."""
    return replies.redirect(target if re.fullmatch(r"/(console/[!-~]*|\?[!-~]*)", target) else "/")


def _form(request: Request, target: str, refusal: HTTPException | None = None) -> Response:
    status, problem = (refusal.status_code, refusal.detail) if refusal else (200, "")
    return replies.page(request, None, "sign_in.html", status, next=target, problem=problem)


@router.get("/sign-in")
async def sign_in_form(request: Request, next: str = "/", code: str = "") -> Response:
    if not code:
        return _form(request, next)
    try:
        await access.sign_in_once(request, response := _onward(next), code)
    except HTTPException as refusal:
        return _form(request, next, refusal)
    return response


@router.post("/sign-in")
async def sign_in(
    request: Request, token: Annotated[str, Form()], next: Annotated[str, Form()] = "/"
) -> Response:
    try:
        await access.sign_in(request, response := _onward(next), token)
    except HTTPException as refusal:
        return _form(request, next, refusal)
    return response


@router.post("/sign-out", dependencies=[Depends(access.require(None))])
async def sign_out(request: Request) -> Response:
    await access.sign_out(request, response := replies.redirect("/sign-in"))
    return response
