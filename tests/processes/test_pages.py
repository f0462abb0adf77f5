"""The dashboard of a real daemon, and the report, in a real browser."""

import re
import shutil
import socket
import threading
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import polars as pl
import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright
from support import (
    MONDAY,
    find_free_port,
    generate_low_rank,
    run_cli,
    skip_missing_dependency,
    write_config,
)

from sensorpca.daemon.web.routes import create_app
from sensorpca.views.pages import VIEW_TITLES

HTML_NAME = "<b>&amp;<img src=x>"
CHANNELS = [f"{name}.count" for name in (HTML_NAME, "A1", "A2", "A3", "A4", "B1", "B2")]
AREAS = {"north": {"detectors": {"include": "^[<A]"}}, "south": {}}
MODEL = {"warm_up": "2d", "components": 2}
STREET = f"Mill Lane {HTML_NAME}"
HOUR_COUNT = 12 * 24
CHROMIUM_ARGS = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]
PATH_PREFIX = "/traffic/pca"
PHONE = {"viewport": {"width": 390, "height": 700}, "has_touch": True, "is_mobile": True}
GET_X_RANGE = "plot => plot.layout.xaxis.range"

expect.set_options(timeout=60_000)


def generate_traffic():
    """Hourly counts, in which the detector named HTML_NAME reads 0 for the last two days."""
    cycle = 30 * np.sin(2 * np.pi * np.arange(HOUR_COUNT) / 24)[:, None]
    values = generate_low_rank(HOUR_COUNT, len(CHANNELS), noise=1) + 30 + cycle
    values[-48:, 0] = 0
    return values


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        skip_missing_dependency("Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=CHROMIUM_ARGS)


@pytest.fixture(scope="module")
def replay_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pages")
    times = pl.Series("time", MONDAY // 1000 + 3600 * np.arange(HOUR_COUNT))
    pl.DataFrame(generate_traffic(), CHANNELS).insert_column(0, times).write_csv(
        directory / "log.csv"
    )
    rows = [(HTML_NAME, "Quay", 50, 10), ("A1", STREET, 50.01, 10), ("A2", "Elm Road", 50, 10.02)]
    register = pl.DataFrame(rows, ["detector", "name", "latitude", "longitude"], orient="row")
    register.write_csv(directory / "register.csv")
    settings = {
        "detectors": {"register": str(directory / "register.csv")},
        "forecast": {"ahead": ["1h", "2h"]},
    }
    config = write_config(
        directory / "c.yaml", timezone="Asia/Tokyo", model=MODEL, areas=AREAS, **settings
    )
    run_cli("replay", directory / "log.csv", "-c", config, "--out", directory / "out")
    return directory / "out"


@pytest.fixture(scope="module")
def proxy_url(replay_directory):
    """The URL of the daemon's web server for the replay, behind a proxy with a path prefix."""
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(
        uvicorn.Config(create_app(replay_directory, is_loopback=True), log_config=None)
    )
    threading.Thread(target=server.run, args=([listener],), daemon=True).start()

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith(f"{PATH_PREFIX}/"):
                return self.send_error(404)
            upstream = HTTPConnection(*listener.getsockname())
            upstream.request("GET", self.path.removeprefix(PATH_PREFIX))
            response = upstream.getresponse()
            self.send_response_only(response.status)
            for header in response.getheaders():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(response.read())
            return upstream.close()

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}{PATH_PREFIX}/"
        proxy.shutdown()
    server.should_exit = True


@pytest.fixture
def page(browser, request):
    """A browser tab in a timezone far from the data's, which records its errors and requests."""
    device = getattr(request, "param", {})
    with browser.new_context(timezone_id="America/Denver", **device) as context:
        tab = context.new_page()
        tab.errors, tab.requests = [], []
        tab.on("console", lambda line: line.type == "error" and tab.errors.append(line.text))
        tab.on("pageerror", lambda error: tab.errors.append(str(error)))
        tab.on("request", lambda request: tab.requests.append(request.url))
        yield tab


def open_link(page, link):
    fragment = link.get_attribute("href")
    link.click()
    expect(page.locator("#page")).to_have_attribute("data-shown", fragment)


def wait_until_rendered(page):
    fragment = page.evaluate("location.hash")
    expect(page.locator("#page")).to_have_attribute("data-shown", fragment)


def select_zoom_range(page, plot):
    plot.scroll_into_view_if_needed()
    box = plot.locator(".nsewdrag").bounding_box()
    initial_range = plot.evaluate(GET_X_RANGE)
    page.mouse.move(box["x"] + 200, box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + 500, box["y"] + 20, steps=4)
    page.mouse.up()
    assert plot.evaluate(GET_X_RANGE) != initial_range
    return plot.evaluate(GET_X_RANGE)


def open_view(page, view):
    open_link(page, page.get_by_label("Views").get_by_text(VIEW_TITLES[view], exact=True))


def list_available_views(page):
    titles = page.get_by_label("Views").get_by_role("link").all_text_contents()
    return [view for view, title in VIEW_TITLES.items() if title in titles]


def assert_plots_rendered(page):
    for plot in page.locator(".plot").all():
        assert plot.locator(".trace path, .heatmaplayer image").count(), plot.inner_text()
    # These elements would exist if a name were interpreted as HTML, by the browser or by Plotly.
    assert page.locator("main img, main b, .plot tspan[style*=bold]").count() == 0


def check_all_views(page):
    """Visit every view, and the pages of the detector named HTML_NAME."""
    for view in list_available_views(page):
        open_view(page, view)
        if view in ("incidents", "detectors", "channels"):
            open_link(page, page.locator("main a", has_text=HTML_NAME).first)
            expect(page.locator("h1")).to_contain_text(HTML_NAME)
        elif view not in ("limits", "forecasts"):
            assert "<b>&" in "".join(page.locator(".plot .ytick").all_text_contents())
        assert page.locator(".plot").count()
        assert_plots_rendered(page)
    bars = page.locator("[data-figure=loadings]")
    bars.evaluate(
        "plot => Plotly.Fx.hover(plot, [{curveNumber: 0, pointNumber:"
        " plot.data[0].hovertext.findIndex(name => name.includes('img'))}])"
    )
    expect(bars.locator(".hovertext")).to_contain_text(HTML_NAME)


def list_external_requests(page, base_url):
    return [url for url in page.requests if not url.startswith((base_url, "data:", "blob:"))]


def test_report_renders_every_view_offline_and_fits_printed_page(page, replay_directory, tmp_path):
    run_cli("report", replay_directory, "-o", report := tmp_path / "report.html")

    page.goto(report.as_uri())
    expect(page.locator("h1")).to_contain_text("1 incident in this period")
    expect(page.locator(".masthead")).to_contain_text("From the replay in out")
    open_view(page, "overview")
    for plot in page.locator(".plot[data-figure=daily], .plot[data-figure=deviation]").all():
        assert plot.evaluate(GET_X_RANGE) == ["2024-01-08 09:00", "2024-01-20 09:00"]

    # The browser prints what is drawn when the listeners return, without waiting for promises.
    page.evaluate(
        "addEventListener('beforeprint', () => { window.edges = [...document.querySelectorAll("
        "'.plot .nsewdrag')].map(area => +area.getAttribute('x') + +area.getAttribute('width')) })"
    )
    page.pdf(format="A4")
    assert page.evaluate("edges") and all(500 < edge < 700 for edge in page.evaluate("edges"))
    assert page.locator(".plot .main-svg").first.bounding_box()["width"] > 1000
    check_all_views(page)
    open_view(page, "overview")
    open_link(page, page.get_by_label("Areas").get_by_text("south"))
    expect(page.locator(".tiles")).to_contain_text("2 of 2")
    assert page.errors == []
    assert list_external_requests(page, report.as_uri()) == []


def test_view_state_survives_reload_and_navigation_behind_proxy(page, proxy_url):
    page.set_viewport_size({"width": 1280, "height": 400})
    page.goto(f"{proxy_url}#view=limits")
    wait_until_rendered(page)
    plot = page.locator("[data-figure=coverage]")
    full_range = plot.evaluate(GET_X_RANGE)
    zoomed_range = select_zoom_range(page, plot)
    scroll_position = page.evaluate("scrollY")
    page.reload()
    wait_until_rendered(page)
    assert (plot.evaluate(GET_X_RANGE), page.evaluate("scrollY")) == (zoomed_range, scroll_position)
    plot.locator(".nsewdrag").dblclick(force=True)
    page.wait_for_function("() => !history.state.zooms.coverage.xaxis")
    assert plot.evaluate(GET_X_RANGE) == full_range

    page.set_viewport_size({"width": 1280, "height": 120})
    open_view(page, "channels")
    page.get_by_role("searchbox").fill("a3")
    expect(page.locator("main a:visible")).to_have_text(["A3.count"])
    page.locator("main a:visible").scroll_into_view_if_needed()
    scroll_position = page.evaluate("scrollY")
    open_link(page, page.locator("main a:visible"))
    page.go_back()
    wait_until_rendered(page)
    assert page.evaluate("scrollY") == scroll_position > 0
    expect(page.locator("main a:visible")).to_have_text(["A3.count"])

    page.set_viewport_size({"width": 1280, "height": 700})
    open_view(page, "incidents")
    page.locator("tr", has_text=HTML_NAME).first.click(position={"x": 5, "y": 10})
    expect(page.locator("h1")).to_contain_text(HTML_NAME)
    open_link(page, page.get_by_text("Earlier"))
    open_link(page, page.get_by_label("Areas").get_by_text("south"))
    expect(page.locator(".notice")).to_contain_text("stood on Sat 13 Jan 2024, 09:00")
    assert page.errors == []
    assert list_external_requests(page, proxy_url) == []


def test_detector_table_sorts_and_filters_and_map_links_to_channel(page, proxy_url):
    page.goto(f"{proxy_url}#view=detectors")
    names = page.locator("tbody tr:visible a")
    expect(names.first).to_have_text(f"Quay ({HTML_NAME})")
    page.get_by_role("button", name="usable").click()
    page.get_by_role("button", name="usable").click()
    expect(names.last).to_have_text(f"Quay ({HTML_NAME})")
    page.get_by_role("button", name="detector", exact=True).click()
    page.get_by_role("button", name="ok: 4").click()
    page.reload()
    expect(names).to_have_text(["A3", "A4", "Elm Road (A2)", f"{STREET} (A1)"])
    page.get_by_role("searchbox").fill("mill")
    expect(names).to_have_count(1)

    open_view(page, "overview")
    chart = page.locator("[data-figure=map]")
    expect(chart.locator(".legendtext")).to_have_text(["faulty: 1", "ok: 2"])
    page.get_by_label("Layers").get_by_text("vd2").click()
    expect(chart.locator(".colorbar")).to_contain_text("vd2")
    marker = min(chart.locator(".point").all(), key=lambda element: element.bounding_box()["y"])
    marker.hover(force=True)
    expect(chart.locator(".hovertext")).to_contain_text(STREET)
    marker.click(force=True)
    expect(page.locator("h1")).to_have_text(f"{STREET} (A1.count)")
    assert page.errors == []
    assert list_external_requests(page, proxy_url) == []


@pytest.mark.parametrize("page", [PHONE], indirect=True)
def test_phone_layout_has_wide_plots_and_swipe_scrolls(page, proxy_url):
    page.goto(f"{proxy_url}#view=limits")
    wait_until_rendered(page)
    boxes = [element.bounding_box() for element in page.locator(".nsewdrag").all()]
    assert min(box["width"] for box in boxes) > 290
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    cdp_session = page.context.new_cdp_session(page)
    y = boxes[0]["y"] + 150
    for phase, offset in [("Start", 0), *(("Move", 20 * n) for n in range(1, 8)), ("End", None)]:
        points = [] if offset is None else [{"x": 200, "y": y - offset}]
        cdp_session.send(
            "Input.dispatchTouchEvent", {"type": f"touch{phase}", "touchPoints": points}
        )
    page.wait_for_function("() => scrollY > 50")


def test_dashboard_updates_through_daemon_lifecycle(page, tmp_path, mosquitto, daemons):
    address = f"127.0.0.1:{find_free_port()}"
    fast_area = {"interval": "1s", "wait_for_late": "1s", "detectors": {"include": "^W"}}
    areas = {"east": fast_area, **AREAS}  # a detector belongs to the first matching area
    settings = {
        "interval": "1h",
        "patience": "1h",
        "state": "state",
        "model": MODEL,
        "areas": areas,
    }
    broker = {"url": mosquitto.start().url}
    config = write_config(tmp_path / "config.yaml", http=address, mqtt=broker, **settings)
    daemon = daemons(config).wait_until_listening()
    client = mosquitto.create_client()
    values = generate_traffic()

    def send_hours(start_hour, stop_hour):
        for hour in range(start_hour, stop_hour):
            row = dict(zip(CHANNELS, values[hour].tolist(), strict=True))
            client.send({"time": MONDAY // 1000 + 3600 * hour, "values": row})
        daemon.wait_for_summary("north", intervals=stop_hour - 1)

    url = f"http://{address}/"
    status_tile = page.locator(".verdict")
    headers = page.goto(f"{url}#area=north").headers
    assert "default-src 'none'" in headers["content-security-policy"]
    assert page.request.post(f"{url}page").status == 405
    expect(status_tile).to_contain_text("Waiting for readings")
    expect(page.get_by_label("Areas").locator(".ok")).to_have_count(0)
    for second in range(int(time.time()) - 3, int(time.time())):
        client.send({"time": second, "values": {"W1.count": 1, "W2.count": 2}})
    assert set(VIEW_TITLES) - set(list_available_views(page)) == {"forecasts"}
    for view in list_available_views(page):
        open_view(page, view)
        assert "Sorry" not in page.locator("main").inner_text()

    send_hours(0, 24)
    open_view(page, "overview")
    expect(status_tile).to_contain_text("Warming up")
    assert_plots_rendered(page)

    send_hours(24, HOUR_COUNT - 48)
    expect(page.locator(".tiles")).to_contain_text("data until Wed 17 Jan 2024, 23:00")
    expect(status_tile).to_contain_text("All is well")
    zoomed_plot, other_plot = (
        page.locator(f"[data-figure={name}]") for name in ("daily", "deviation")
    )
    zoomed_range = select_zoom_range(page, zoomed_plot)

    send_hours(HOUR_COUNT - 48, HOUR_COUNT)
    page.wait_for_function(
        "() => document.querySelector('.plot').data.at(-1).x.at(-1) === '2024-01-18 12:00'"
    )
    expect(page.locator(".tiles")).to_contain_text("data until Fri 19 Jan 2024, 23:00")
    expect(status_tile).to_contain_text("1 incident needs a look")
    assert zoomed_plot.evaluate(GET_X_RANGE) == zoomed_range
    assert other_plot.evaluate(GET_X_RANGE) == ["2024-01-12 23:00", "2024-01-19 23:00"]
    open_link(page, page.get_by_text("Earlier"))
    assert other_plot.evaluate(GET_X_RANGE) == ["2024-01-08", "2024-01-12 23:00"]
    open_link(page, page.get_by_text("Later"))
    check_all_views(page)

    run_cli("ack", daemon.state, "north-detector", "--until", "2100-01-01", "--note", HTML_NAME)
    open_view(page, "overview")
    expect(page.locator(".ack")).to_have_text(
        f"Acknowledged until Fri 1 Jan 2100, 00:00: {HTML_NAME}"
    )
    expect(status_tile).to_contain_text("All is well")
    assert_plots_rendered(page)

    # Neither other areas' messages nor a rejected message may mask this area's outage.
    client.send(b"rubbish")
    open_link(page, page.get_by_label("Areas").get_by_text("east"))
    expect(status_tile).to_contain_text("No readings for")
    expect(page.locator(".tiles")).to_contain_text("0 of 2")
    expect(page.locator(".tiles")).not_to_contain_text(re.compile("Last reading[01] s"))
    page.goto(f"{url}#area={HTML_NAME[:3]}")
    expect(page.locator("main")).to_contain_text("there is no area '<b>'")
    assert page.errors == []
    assert list_external_requests(page, url) == []

    daemon.kill()
    expect(page.get_by_role("alert")).to_contain_text(re.compile(r"Lost the daemon.*\(UTC\)"))
    daemons(config).wait_until_listening()
    expect(page.locator("#lost")).to_be_hidden()
    page.goto(f"{url}#view=limits")
    mosquitto.stop_process()
    expect(page.locator(".problem.critical")).to_contain_text("Not listening")
