"""Each workflow of the web app, in a real browser."""

import re
import zipfile
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from reidmix import Gallery
from reidmix.data.synthetic import SITES
from reidmix.data.synthetic_video import draw_frames
from reidmix.server.workers.scheduler import Scheduler
from support.galleries import create_labelled_gallery
from support.injection_payload import INJECTION_PAYLOAD
from support.serving import TOKEN, serve_gallery
from support.three_cameras import build_trajectories, index_camera, list_journeys

expect.set_options(timeout=30_000)


@contextmanager
def open_web_app(browser, gallery):
    """Yield a page of a tablet's size. Assert no script error, no request to another host, and no overflow."""
    with serve_gallery(gallery) as client, browser.new_context(viewport={"width": 820, "height": 1100}) as context:
        page, page_errors, requested_urls = context.new_page(), [], []
        page.on("pageerror", lambda error: page_errors.append(error))
        context.on("request", lambda request: requested_urls.append(request.url.removeprefix("blob:")))
        page.goto(f"{client.base_url}/?token={TOKEN}")
        yield page
        assert page_errors == []
        assert [url for url in requested_urls if not url.startswith((f"{client.base_url}/", "data:"))] == []
        assert TOKEN not in page.url
        assert page.evaluate("document.documentElement.scrollWidth") <= 820


@pytest.fixture
def page(browser, site_gallery):
    with open_web_app(browser, site_gallery) as page:
        yield page


def open_screen(page, screen):
    page.get_by_role("navigation").get_by_role("link", name=screen).click()
    expect(page).to_have_title(f"{screen} · reidmix")
    expect(page.locator("main[aria-busy]")).to_have_count(0)


def test_upload_to_empty_gallery_and_search_from_video_player(browser, site_gallery, scenes, tmp_path):
    (gallery := Gallery(tmp_path / "new")).create("fast")
    gallery.model_cache.detectors.update(site_gallery.model_cache.detectors)
    with open_web_app(browser, gallery) as page:
        page.get_by_role("link", name="Add videos").click()
        page.locator("input[type=file]").set_input_files([scenes / "door.mp4", scenes / "hall.mp4"])
        expect(page.locator(".badge.done")).to_have_count(2)
        page.get_by_label("Play door.mp4").click()
        expect(page.locator("button.box:visible")).to_have_count(2)
        page.get_by_role("button", name="Play").click()
        expect(page.locator("main")).to_contain_text("0:00:01 of 0:00:03")
        min(page.locator("button.box").all(), key=lambda box: box.bounding_box()["x"]).dispatch_event("click")
        expect(page.locator("h1")).to_contain_text("1 likely")
        expect(page.locator(".card.likely")).to_contain_text("hall")


def test_browsing_by_keyboard_filter_bookmark_and_back(page):
    expect(page.locator(".card")).to_have_count(4)
    page.get_by_label("Camera").select_option("door")
    expect(page.locator(".card")).to_have_count(2)
    for key in ("ArrowRight", "ArrowRight", "Enter"):  # the second card, whose person is also in the hall
        page.keyboard.press(key)
    page.reload()
    expect(page.locator(".lane button")).to_have_count(2)
    page.locator(".lane button.likely").click()
    expect(page.locator("dialog video")).to_have_js_property("videoWidth", 640)
    page.keyboard.press("Escape")
    page.go_back()
    expect(page.get_by_label("Camera")).to_have_value("door")


def test_picking_a_person_in_a_photo_confirming_rejecting_and_downloading(page, site_gallery, tmp_path):
    next(draw_frames(SITES[0], build_trajectories([0, 3]), 1, seed=9))[0].save(tmp_path / "scene.png")
    open_screen(page, "Search")
    page.locator("input[type=file]").set_input_files(tmp_path / "scene.png")
    page.locator("button.box", has_text="1").click()
    expect(page.locator(".card.likely")).to_have_count(2)
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert "journey/02-hall.mp4" in zipfile.ZipFile(download.value.path()).namelist()

    page.locator(".card.likely", has_text="door").get_by_role("button", name="Confirm").click()
    expect(page.locator(".badge.checked")).to_have_count(1)
    page.locator(".card.likely", has_text="hall").get_by_role("button", name="Reject").click()
    expect(page.locator(".card")).to_have_count(3)
    page.locator(".card", has_text="hall").get_by_role("button", name="Confirm").click()
    expect(page.locator(".badge.checked")).to_have_count(2)
    assert list_journeys(site_gallery)[1] == ["door:1", "hall:1"]


def test_confirmed_match_stays_confirmed_and_is_exported(page):
    search_url = f"{page.url.partition('#')[0]}#/search?track=1"
    page.goto(search_url)
    page.locator(".card.unlikely", has_text="hall").get_by_role("button", name="Confirm").click()
    expect(page.locator(".badge.checked")).to_have_count(1)
    open_screen(page, "People")
    page.goto(search_url)
    expect(page.locator("h1")).to_have_text("1 confirmed and 1 likely")
    expect(page.locator("main")).to_contain_text("likely sightings: 3.")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert sum(name.endswith(".mp4") for name in zipfile.ZipFile(download.value.path()).namelist()) == 3


def test_merging_naming_splitting_and_erasing_people(page, site_gallery):
    open_screen(page, "People")
    for person in (2, 3):
        page.get_by_label(f"Select Person {person}").check()
    page.get_by_role("button", name="Merge").click()
    page.get_by_label("Name").fill(INJECTION_PAYLOAD)
    page.get_by_role("button", name="Save").click()
    expect(page.locator("h1")).to_have_text(f"Person 2: {INJECTION_PAYLOAD}")
    page.get_by_label("Select this sighting").last.check()
    page.get_by_role("button", name="Split").click()
    expect(page.locator(".card")).to_have_count(1)
    page.get_by_role("button", name="Erase").click()
    page.get_by_role("button", name="Erase for good").click()
    expect(page.locator("h1")).to_have_text("2 people")
    assert list_journeys(site_gallery) == {1: ["door:1", "hall:2"], 4: ["hall:1"]}


def test_erasing_a_person_offers_their_remaining_sightings(page, site_gallery):
    site_gallery.split(4)
    page.goto(f"{page.url.partition('#')[0]}#/people/1")
    page.get_by_role("button", name="Erase").click()
    expect(page.locator("dialog .card")).to_have_count(1)
    page.get_by_label("Also erase sighting 4").check()
    page.get_by_role("button", name="Erase for good").click()
    expect(page.locator("h1")).to_have_text("2 people")
    assert list_journeys(site_gallery) == {2: ["door:2"], 3: ["hall:1"]}


def test_counts_cameras_and_error_screens(page):
    for screen, text in (("Counts", "3different people"), ("Cameras", "No live cameras")):
        open_screen(page, screen)
        expect(page.locator("main")).to_contain_text(text)
    page.goto(page.url.replace("#/cameras", "#/people/99"))
    expect(page.locator("main")).to_contain_text("has no person 99")
    page.context.clear_cookies()
    page.reload()
    expect(page.locator("main")).to_contain_text("needs its token")


def test_swagger_ui_loads_and_sends_a_request_without_console_errors(page):
    console_errors = []
    page.on("console", lambda message: message.type == "error" and console_errors.append(message.text))
    page.get_by_role("navigation").get_by_role("link", name="API").click()
    expect(page.locator(".swagger-ui .title")).to_contain_text("reidmix")
    expect(page.locator(".opblock-summary-path[data-path='/api/search']")).to_be_visible()
    page.locator(".opblock-summary-path[data-path='/api/status']").click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text('"sightings": 4')
    assert console_errors == []


@pytest.mark.parametrize(("screen", "row_count"), [("sightings", 4), ("people", 3), ("videos", 2)])
def test_pager_follows_cursors(page, screen, row_count):
    page.goto(f"{page.url.partition('#')[0]}#/{screen}?limit={row_count - 1}")
    expect(page.locator(".pager")).to_contain_text(f"{row_count} in all")
    expect(page.locator(".card")).to_have_count(row_count - 1)
    first_href = page.locator("a.picture").first.get_attribute("href")
    page.get_by_role("link", name="Older").click()
    expect(page.get_by_role("link", name="Older")).to_have_count(0)
    expect(page.locator(".card")).to_have_count(1)
    expect(page.locator("a.picture")).not_to_have_attribute("href", first_href)
    page.get_by_role("link", name="Newest").click()
    expect(page.locator("a.picture").first).to_have_attribute("href", first_href)


@pytest.mark.parametrize("screen", ["People", "Counts"])
def test_unlinked_notice_shows_until_sightings_are_linked(browser, site_gallery, scenes, monkeypatch, screen):
    monkeypatch.setattr(Scheduler, "schedule_linking", lambda _: None)
    with open_web_app(browser, site_gallery) as page:
        index_camera(site_gallery, scenes, "yard")
        open_screen(page, screen)
        expect(page.locator(".notice")).to_contain_text("2 new sightings")
        site_gallery.link()
        expect(page.locator(".notice")).to_have_count(0)
        expect(page.locator("main")).to_contain_text(re.compile("4 people|4different people"))


def test_searching_by_clothes(page):
    open_screen(page, "Search")
    page.get_by_label("Wearing").fill("RED jacket, a monocle")
    page.keyboard.press("Enter")
    expect(page.locator("main")).to_contain_text("Understood: red top. Not understood: monocle")
    expect(page.locator(".card")).to_have_count(4)
    page.get_by_label("Wearing").fill("tall")
    page.keyboard.press("Enter")
    expect(page.locator("main")).to_contain_text("not understood: tall")


def test_adaptation_replaces_the_model_and_keeps_people(browser, crowd, fitted, tmp_path):
    with open_web_app(browser, gallery := Gallery(create_labelled_gallery(tmp_path / "g", crowd, fitted))) as page:
        expected_journeys = list_journeys(gallery)
        open_screen(page, "Model")
        page.get_by_role("button", name="Learn this site").click()
        expect(page.locator("main")).to_contain_text("The gallery now uses the new model")
        expect(page.locator("main")).to_contain_text("Adapted on 96 crops")
        assert list_journeys(gallery) == expected_journeys
