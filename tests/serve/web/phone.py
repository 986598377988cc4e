"""Headless Chromium at the size of a phone. SCREENSHOTS=folder keeps what it showed."""

import os
import re
import shutil

import pytest
from playwright.sync_api import sync_playwright

HEIGHTS = {320: 568, 360: 740, 390: 844}


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        # A worker needs a certificate that the browser accepts, and the proxy's is its own.
        chromium = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--ignore-certificate-errors"]
        )
        yield chromium
        chromium.close()


@pytest.fixture
def page(browser, rig, request):
    """Any script error, breach of the content policy or request to another machine fails the test."""
    width = getattr(request, "param", 360)
    size = {"width": width, "height": HEIGHTS[width]}
    context = browser.new_context(viewport=size, has_touch=True, is_mobile=True, device_scale_factor=2)
    opened, trouble = context.new_page(), []
    opened.on("pageerror", lambda error: trouble.append(error))
    opened.on("console", lambda said: re.search("Policy|Trusted", said.text) and trouble.append(said.text))
    opened.on(
        "request",
        lambda sent: (
            sent.url.startswith((rig.url or rig.folder.as_uri(), *rig.fronts)) or trouble.append(sent.url)
        ),
    )
    yield opened
    context.close()
    assert trouble == []


def tap(page, name):
    page.get_by_role("button", name=name, exact=True).tap()


def look(page, name):
    """Nothing is wider than the phone, and every control is large enough for a thumb."""
    width = page.viewport_size["width"]
    assert page.evaluate("() => document.documentElement.scrollWidth") <= width
    boxes = "all => all.map(one => one.getBoundingClientRect()).map(box => [box.height, box.right])"
    sizes = page.locator("button:visible").evaluate_all(boxes)
    assert all(height >= 44 and right <= width for height, right in sizes if height)
    for scheme in ("light", "dark") if os.environ.get("SCREENSHOTS") else ():
        page.emulate_media(color_scheme=scheme)
        page.screenshot(path=f"{os.environ['SCREENSHOTS']}/{name}-{width}-{scheme}.png")
