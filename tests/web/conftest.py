import pytest
from playwright.sync_api import sync_playwright

from tests.support.console import Clinic
from tests.support.gateway import Gateway
from tests.support.programs import program

QUIET = "--disable-gpu --disable-quic --no-first-run --disable-sync"
QUIET += " --disable-background-networking --disable-component-update"


@pytest.fixture(scope="session")
def clinic(tmp_path_factory):
    """One gateway for all these tests. Each that changes something admits a patient of its own."""
    folder = tmp_path_factory.mktemp("console")
    (folder / "mappings").mkdir()
    settings = {
        "mappings_dir": folder / "mappings",
        "authorities": '{"HOSPITAL": "https://hospital.example/mrn"}',
    }
    with Gateway(folder, **settings) as gateway:
        yield Clinic(gateway)


# Not for the session: Playwright keeps an event loop running in this thread, which would break asyncio.run.
@pytest.fixture(scope="module")
def chromium():
    path = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET.split())


@pytest.fixture
def browser(chromium, clinic):
    """Gives a page signed in under a role. No page may break the policy, or load from outside."""
    contexts, complaints = [], []

    def open_page(role=None):
        contexts.append(chromium.new_context(base_url=clinic.gateway.url))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: complaints.append(error))
        page.on(
            "console", lambda note: "Content Security Policy" in note.text and complaints.append(note.text)
        )
        page.on(
            "request", lambda r: r.url.startswith((clinic.gateway.url, "data:")) or complaints.append(r.url)
        )
        if role:
            page.request.post("/sign-in", form={"token": clinic.tokens[role]}, max_redirects=0)
            page.goto("/")
        return page

    open_page.complaints = complaints
    yield open_page
    for context in contexts:
        context.close()
    assert not complaints
