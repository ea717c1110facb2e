"""One kernel's sections of the page, in Chromium."""

import re
import time

import numpy as np
import pytest

import tirx_prof as tp
from tests.report import subjects
from tests.report.browsing import FIRST_ROW, LEFT, RIGHT, details, pixels, point, settle, stretch
from tests.report.subjects import HOSTILE, content_of, fault, launches_of, quietly
from tests.support.buffers import BEGIN, END, INSTANT, managed_capture, managed_lane, steady_timer
from tests.support.commands import ROOT
from tirx_prof.support import text

api = pytest.importorskip("playwright.sync_api")
SHOWN = HOSTILE.replace("\u2028", r"\u2028")  # a character that steers text is spelled out


def one_lane():
    """10 us; A from 2 to 6 us, B within it from 3 to 4 us, and an instant at 8 us."""
    markers = [(4000, 0, BEGIN), (6000, 1, BEGIN, 2**62 + 1), (8000, 1, END), (12000, 0, END)]
    lane = managed_lane([*markers, (16000, 2, INSTANT, -5)], 0, 20000, steady_timer)
    return managed_capture([lane], tick_ns=1)


def lossy():
    markers = [(100 * it, 0, (BEGIN, END)[it % 2]) for it in range(1, 21)][1:]
    return quietly(managed_capture, [managed_lane(markers, 0, 4000, steady_timer, room=8)])


@pytest.mark.parametrize(
    "make",
    [
        lambda: fault("few-stages-summary"),
        lambda: subjects.many_records(2, 40),
        lambda: subjects.raw({0: [(5, 0, INSTANT)]}),
        subjects.version_1,
        lossy,
    ],
    ids=["summary", "raw", "one instant", "version 1", "lossy"],
)
def test_each_kind_of_capture_shows_its_summary(show, make):
    capture = make()
    page = show(capture.to_html())
    for fold in page.locator("#roles .fold button").all()[::-1]:
        fold.click()
    rows = [it.split("\t") for it in page.locator("#roles tbody tr").all_inner_texts()]
    assert [it[:3] for it in rows] == [
        [row.region, f"{row.count:,}", text.duration(row.total_ns)] for row in capture.summary()
    ]
    assert page.locator("h2:visible").first.inner_text() == "Findings"
    assert page.locator("#timeline canvas").count() == (capture.trace.mode == "trace")
    assert page.locator(".warning").count() == len(capture.warnings)
    assert not re.search("undefined|NaN|null|false", page.inner_text("main"))
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_hovering_tells_the_events_own_figures(show):
    page = show(one_lane().to_html())
    lane = {"lane": "block 0, warpgroup 0"}
    point(page, 3500)
    figures = {"start": "2,000 ns", "duration": "4,000 ns", "cycles": "8,000"}
    assert details(page) == {"name": "A", **lane, **figures}
    point(page, 3500, FIRST_ROW + 18)
    figures = {"start": "3,000 ns", "duration": "1,000 ns", "cycles": "2,000"}
    assert details(page) == {"name": "B", **lane, **figures, "value": str(2**62 + 1)}
    point(page, 8000, FIRST_ROW + 31)
    assert details(page) == {"name": "C", **lane, "at": "8,000 ns", "value": "-5"}
    point(page, 7000)
    assert page.is_hidden(".tip")


def test_a_region_is_painted_where_it_ran_in_the_colour_of_its_legend(show):
    page = show(one_lane().to_html())
    painted = page.eval_on_selector(
        "#timeline canvas",
        f"""(canvas) => {{
            const {{ data }} = canvas.getContext("2d").getImageData(0, 47, canvas.width, 1);
            const colour = document.querySelector(".legend .swatch").style.background;
            const at = (x) => `rgb(${{data.slice(4 * x, 4 * x + 3).join(", ")}})` === colour;
            const xs = [...Array(canvas.width).keys()].filter(at);
            return [xs[0], xs.at(-1)].map((x) => (x - {LEFT}) / (canvas.width - {LEFT + RIGHT}));
        }}""",
    )
    assert painted == pytest.approx([0.2, 0.6], abs=0.003)


def test_wheel_drag_keys_and_reset(show):
    page = show(one_lane().to_html())
    x, y = point(page, 2000)
    page.keyboard.down("Control")
    page.mouse.wheel(0, -240)
    page.keyboard.up("Control")
    api.expect(page.locator(".status")).not_to_contain_text("10,000")
    assert stretch(page) == pytest.approx((1000, 6000), abs=15)
    to_x, _ = point(page, 1500)
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(to_x, y, steps=3)
    page.mouse.up()
    assert stretch(page) == pytest.approx((1500, 6500), abs=20)
    page.get_by_role("button", name="Reset").click()
    assert stretch(page) == (0, 10000)
    for key, expected in [("w", (2500, 7500)), ("d", (3500, 8500)), ("s", (0, 10000))]:
        page.press("#timeline canvas", key)
        assert stretch(page) == expected


def test_the_wheel_alone_scrolls_the_page_at_any_zoom(show):
    page = show(fault("tuned").to_html())
    page.press("#timeline canvas", "w")
    before = stretch(page)
    for step in (120, -120):
        point(page, sum(before) / 2)
        top = page.evaluate("scrollY")
        page.mouse.wheel(0, step)
        page.wait_for_function(f"() => scrollY === {top + step}")
    assert stretch(page) == before


def test_an_arrow_stays_when_its_ends_are_out_of_view(show):
    capture = fault("few-stages")
    page = show(capture.to_html(blocks=[0]))
    block = content_of(launches_of(capture, blocks=[0])[0]["timeline"]["blocks"][0])
    start_ns = np.cumsum(block["start_step_ns"])
    tails = start_ns[np.cumsum(block["waker_step"])]
    heads = (start_ns + block["duration_ns"])[np.cumsum(block["woken_step"])]
    for _ in range(10):
        page.press("#timeline canvas", "w")
    first, last = stretch(page)
    assert ((tails < first) & (heads > last)).any()
    crossing = ((tails <= last) & (heads >= first)).sum()
    assert f"; {crossing} arrow(s)" in page.inner_text(".status")
    is_ink = pixels(page)[46:, LEFT + 2 : -RIGHT - 2, :3].max(axis=2) < 170
    assert is_ink.any(axis=0).mean() > 0.9


def test_another_block_is_brought_into_view(show):
    lanes = [managed_lane([], 2 * a, 2 * a + 2000, steady_timer) for a in (0, 9000)]
    page = show(managed_capture(lanes, tick_ns=1).to_html())
    for index, expected in [(1, (0, 1040)), (2, (8960, 10000)), (0, (8960, 10000))]:
        page.get_by_label("Block", exact=True).select_option(index=index)
        assert stretch(page) == expected


def test_occupancy_leads_to_the_block_of_the_tail(show):
    capture = fault("133-tiles")
    page, lanes = show(capture.to_html()), capture.lanes()
    last = lanes["block"][lanes["end_ns"].argmax()]
    canvas = page.locator("#occupancy canvas")
    position = {"x": canvas.bounding_box()["width"] - 80, "y": 80}
    canvas.scroll_into_view_if_needed()
    settle(page)
    canvas.hover(position=position)
    assert details(page)["last to end"] == f"block {last}"
    canvas.click(position=position)
    settle(page)
    assert page.get_by_label("Block", exact=True).input_value().startswith(f"block {last},")
    api.expect(page.locator("#timeline canvas")).to_be_in_viewport()


def test_occupancy_leads_to_the_nearest_block_if_the_page_has_none_that_runs_then(show):
    waves = [managed_lane([], 2000 * it, 2000 * (it + 1), steady_timer) for it in range(10)]
    page = show(managed_capture(waves, tick_ns=1).to_html(blocks=[0, 9]))
    canvas = page.locator("#occupancy canvas")
    canvas.scroll_into_view_if_needed()
    settle(page)
    position = {"x": LEFT + 0.75 * (canvas.bounding_box()["width"] - LEFT - RIGHT), "y": 80}
    canvas.hover(position=position)
    assert details(page)["last to end"] == "block 7; --blocks 7 adds it"
    assert details(page)["click"] == "shows block 9, the nearest that this page has"
    canvas.click(position=position)
    settle(page)
    assert page.get_by_label("Block", exact=True).input_value().startswith("block 9,")


def test_a_waits_shares_are_explained(show):
    capture = fault("few-stages")
    page, finding = show(capture.to_html()), capture.diagnose()[0]
    page.locator(".shares summary").first.click()
    gain, margin, blocked = page.locator(".finding").first.locator(".shares li").all_inner_texts()
    page.locator(".finding .place button").first.click()
    assert f"{finding.share:.0%} is how much sooner the kernel would end" in gain
    assert margin.startswith(page.inner_text(".target .shade b") + " of the consumer's time")
    assert blocked.startswith('"Blocked"')


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_dimmed_names_can_be_read(show, scheme):
    page = show(one_lane().to_html())
    page.emulate_media(color_scheme=scheme)
    page.locator(".legend button", has_text="B").click()
    left = LEFT + round(0.2 * (pixels(page).shape[1] - LEFT - RIGHT))
    name = pixels(page)[48:62, left + 2 : left + 20, :3].mean(axis=2)
    assert name.max() - name.min() > 120


def test_arrows_come_with_zoom(show):
    page = show(fault("tuned").to_html())
    assert "zoom in for arrows" in page.inner_text(".status")
    for _ in range(5):
        page.press("#timeline canvas", "+")
    api.expect(page.locator(".status")).to_contain_text(re.compile(r"; \d+ arrow"))


def test_switching_launches_and_blocks(show):
    capture = subjects.ranks(fault("133-tiles"), fault("slow-block"))
    page = show(capture.to_html(blocks=[0, 9]))
    for index, kernel in enumerate(sorted(capture.diagnose().kernels, key=lambda it: it.kernel)):
        page.get_by_label("Kernel").select_option(index=index)
        assert stretch(page) == (0, kernel.span_ns)
        assert page.inner_text("#kernel h2") == kernel.kernel
    both = page.locator("#timeline canvas").bounding_box()["height"]
    page.get_by_label("Block", exact=True).select_option(index=2)
    settle(page)
    assert page.locator("#timeline canvas").bounding_box()["height"] < 0.6 * both


def test_a_finding_leads_to_its_line_and_folds_open(show):
    capture = subjects.with_readings(fault("few-stages"))
    page, frame = show(capture.to_html()), capture.diagnose()[0].frames[-1]
    page.locator(".finding .place button").first.click()
    api.expect(page.locator(".target")).to_be_in_viewport()
    assert page.inner_text(".target .number") == str(frame.line)
    assert page.inner_text(".target .code").strip() == frame.text
    while page.locator("#source .fold button").count():
        page.locator("#source .fold button").first.dispatch_event("click")
    code = page.locator(".code:not(.machine)").all_text_contents()
    assert code == capture.trace.sources[0].text.splitlines()
    assert "45.0%" in page.locator(".reasons tr", has_text="global or local memory").inner_text()
    assert page.locator(".counters tbody tr").all_inner_texts() == [
        "DRAM\tdram__bytes.sum\t2.50 GB",
        "percent\tsm__busy.pct\t-",
    ]
    assert capture.counters.method() in page.inner_text("#counters")


def test_names_stay_text(show):
    page = show(subjects.hostile().to_html())
    page.locator(".bar div").first.hover()
    parts = "h1 .warning #findings .legend #roles .code .reasons #counters #probes .tip"
    for part in parts.split():
        assert SHOWN in page.locator(part).first.text_content(), part
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    assert page.evaluate("window.hit") is None


def test_the_policy_stops_other_scripts_and_loads(show):
    extra = '<script>window.hit = 1</script><img src="data:,"></body>'
    page = show(one_lane().to_html().replace("</body>", extra))
    assert page.evaluate("window.hit") is None
    assert page.evaluate("fetch('data:,').then(() => 'loaded', () => 'refused')") == "refused"
    assert all("Content Security Policy" in it for it in page.complaints)
    page.complaints.clear()


def test_several_share_a_notebook(show):
    page = show(f"<!doctype html>{one_lane()._repr_html_()}{subjects.hostile()._repr_html_()}")
    first, second = (page.frame_locator(f"iframe >> nth={it}") for it in range(2))
    api.expect(first.locator(".status")).to_have_text("0 to 10,000 ns")
    assert second.locator("h1").text_content() == SHOWN
    assert page.evaluate("[...document.querySelectorAll('iframe, img')].map(f => f.contentDocument)"
                         ) == [None, None]  # fmt: skip


def test_dark_repaints(show):
    page = show(one_lane().to_html())
    corner = "(canvas) => canvas.getContext('2d').getImageData(0, 0, 1, 1).data[0]"
    page.emulate_media(color_scheme="dark")
    settle(page)
    assert page.eval_on_selector("#timeline canvas", corner) == 0x14


def test_a_million_records_in_one_lane_are_quick(show):
    capture = subjects.many_records(1, 1_000_000)
    start = time.perf_counter()
    html = capture.to_html()
    page = show(html)
    page.press("#timeline canvas", "w")
    first, last = stretch(page)
    assert time.perf_counter() - start < 20  # a few seconds on an idle machine
    assert len(html.encode()) < 5_000_000
    assert last - first == pytest.approx(capture.span_ns / 2, abs=1)
    assert "Left out" not in page.inner_text("main")


def test_the_units_are_drawn_and_read_out_under_the_pointer(show):
    capture = tp.load(ROOT / "tests/data/capture-v4.tirxprof")
    page = show(capture.to_html())
    canvas = page.locator("#units canvas")
    assert "DRAM 29%" in canvas.get_attribute("aria-label")
    canvas.scroll_into_view_if_needed()
    settle(page)
    canvas.hover(position={"x": LEFT + 3, "y": 80})
    first = capture.trace.examination.tracks.percents["active SMs"][0]
    assert f"active SMs\n{first:g}%" in page.locator(".tip").inner_text()
