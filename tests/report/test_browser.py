"""The report, and optuna-dashboard on our studies, in headless Chromium."""

import math
import shutil
import threading
from contextlib import contextmanager
from dataclasses import replace
from wsgiref.simple_server import make_server

import numpy as np
import pytest
import torch
from torch import nn

import autoreg
from autoreg import Action, Finding
from autoreg.report.dashboard import publish

playwright = pytest.importorskip("playwright.sync_api")
LABELS = ["<b>a</b>", "$x$ &amp; %{y}"]
TEXT = "</script><img src=x> <b>b</b> **c** _d_ `e` [f](g) ![h](i) ~~j~~ | &amp; \\ www.example.test a@example.test"


@pytest.fixture(scope="module")
def result(rings, tmp_path_factory):
    """Its labels, findings and notes are full of markup."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 2))
    tuned = autoreg.tune(
        model,
        (rings[0], np.array(LABELS)[rings[1]]),
        n_trials=10,
        training=autoreg.Training(max_epochs=20),
        storage=tmp_path_factory.mktemp("study"),
        n_jobs=1,
        progress=False,
    )
    findings = [Finding("leakage", "error", f"# {TEXT}", (Action(f"Drop {TEXT}"),))]
    return replace(tuned, findings=findings, record=replace(tuned.record, notes=[f"- {TEXT}"], model=TEXT))


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@contextmanager
def visit(browser, url, *, allowed, width):
    """The page and its troubles: console errors, and requests outside `allowed`, which are stopped."""
    troubles = []

    def screen(route):
        if route.request.url.startswith(allowed):
            route.continue_()
        else:
            troubles.append(route.request.url)
            route.abort()

    with browser.new_page(viewport={"width": width, "height": 800}) as page:
        page.set_default_timeout(90_000)
        page.route("**/*", screen)
        page.on("pageerror", lambda error: troubles.append(str(error)))
        page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
        page.goto(url)
        yield page, troubles


def test_the_report_draws_offline_on_a_phone_and_on_paper_and_text_stays_text(result, browser, tmp_path):
    url = result.report(tmp_path / "report.html").as_uri()
    with visit(browser, url, allowed=url, width=360) as (page, troubles):
        marks = ".js-line, .point, .hm image"
        drawn = page.eval_on_selector_all("[data-figure]", f"all => all.map(f => f.querySelectorAll('{marks}').length)")
        assert len(drawn) > 12 and all(drawn)
        assert page.evaluate("document.documentElement.scrollWidth") == 360

        confusion = page.locator(".panel", has_text="Confusion")
        assert confusion.locator(".ytick").all_text_contents() == sorted(LABELS)
        assert page.locator(".finding p").inner_text() == f"# {TEXT}"
        assert page.title().startswith(TEXT) and page.locator("img, main a").count() == 0

        page.emulate_media(media="print")
        page.wait_for_function(
            """[...document.querySelectorAll('[data-figure]')].every(
                f => Math.abs(f.querySelector('svg').getBoundingClientRect().width - f.clientWidth) < 2)"""
        )
        assert page.locator("main").bounding_box()["width"] == 680
    assert troubles == []


def test_the_dashboard_shows_the_note_as_text_beside_our_figures(result, browser):
    dashboard = pytest.importorskip("optuna_dashboard")
    publish(result, result.study._storage, deadline=math.inf)
    with make_server("127.0.0.1", 0, dashboard.wsgi(result.study._storage)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        home = f"http://127.0.0.1:{server.server_port}/"
        try:
            with visit(browser, f"{home}dashboard/studies/0", allowed=home, width=1400) as (page, _):
                page.wait_for_function("document.querySelectorAll('[id^=user-defined-plot] .gtitle').length == 5")
                confusion = page.locator("[id='user-defined-plot:autoreg-errors-0']")
                assert confusion.locator(".ytick").all_text_contents() == sorted(LABELS)

                page.locator("a[href$=note]").click()
                note = page.locator("h3", has_text="gain").locator("..")
                text = note.inner_text().replace("\u2060", "")
                assert all(f"{start} {TEXT}" in text for start in ("#", "Drop", "-"))
                assert note.locator("a, img, em, code, del, b").count() == 0 and "rewrites" not in text
        finally:
            server.shutdown()
