"""A real browser that can reach no host."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@contextlib.contextmanager
def open_browser():
    with sync_playwright() as playwright:
        found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
        with contextlib.closing(playwright.chromium.launch(executable_path=found, args=QUIET)) as browser:
            yield browser
