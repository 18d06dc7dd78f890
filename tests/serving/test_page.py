"""The page, in Debian's Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from starlette.applications import Starlette
from starlette.routing import Mount

import trine
from servers import STORY_MODEL, Steps, create_app, in_thread, serving, wait_until, write_speaker

THOUGHTS = ["<think>", "<b>Hm</b>", "</think>"]
MARKUP = [
    "<img src=x onerror='document.title=1'>",
    "\n  <script>document.title=2</script>",
    " &lt;é",
]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        # No name resolves, so neither the page nor the browser can reach another host.
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[rules])


@pytest.fixture
def page(browser):
    page, errors, urls = browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: urls.append(request.url))
    yield page
    page.close()
    assert not errors
    assert len({url.split("/")[2] for url in urls}) == 1


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    with serving(write_speaker(tmp_path_factory.mktemp("speaker"), THOUGHTS + MARKUP)) as server:
        yield server


@pytest.fixture(scope="module")
def story():
    with serving(STORY_MODEL, name="<i>story</i>") as server:
        yield server


def send(page, text):
    """Returns the body that the page posts."""
    page.get_by_role("textbox").fill(text)
    with page.expect_response("**/completions") as response:
        page.keyboard.press("Enter")
    return response.value.request.post_data_json


def finish(page):
    expect(page.get_by_role("button", name=re.compile("Send|Continue"))).to_be_visible()


def test_it_chats_and_text_stays_text(page, speaker):
    page.goto(speaker.url)
    send(page, "<u>Hello</u>")
    finish(page)
    assert page.locator(".user").text_content() == "<u>Hello</u>"
    assert page.locator(".assistant > span").inner_text() == "".join(MARKUP)
    expect(page.locator("details")).to_contain_text("<b>Hm</b>")
    assert page.locator("#log :is(img, script, b, u)").count() == 0
    assert page.title() == "trine"

    contents = [message["content"] for message in send(page, "More")["messages"]]
    assert contents == ["<u>Hello</u>", "".join(MARKUP), "More"]
    page.get_by_role("button", name="Start again").click()
    finish(page)
    assert send(page, "Anew")["messages"] == [{"role": "user", "content": "Anew"}]
    assert page.locator("article").count() == 2


def test_it_continues_a_text_as_it_comes_and_stops(page, story):
    def told(tokens):
        return (
            "Once upon a time"
            + story.model.generate(["Once upon a time"], max_tokens=tokens)[0].text
        )

    start, more, rest = told(1), told(5), told(8)
    page.goto(story.url)
    expect(page.locator("#model")).to_have_text("<i>story</i>")
    page.get_by_label("Temperature").fill("0")
    with Steps() as steps:
        send(page, "Once upon a time ")
        steps.run()
        expect(page.get_by_role("log")).to_have_text(start)
        steps.run(4)
        expect(page.get_by_role("log")).to_have_text(more)
        expect(page.locator("#speed")).to_have_text(re.compile(r"^5 tokens.* [\d.]+ tokens/s$"))
        page.get_by_role("button", name="Stop").click()
        finish(page)
        wait_until(lambda: story.metrics().get("trine_choices_total:cancelled"))
    expect(page.get_by_role("alert")).to_be_hidden()
    page.get_by_label("Max tokens").fill("3")
    assert send(page, "")["prompt"] == more
    expect(page.get_by_role("log")).to_have_text(rest)


def test_an_error_is_shown_and_the_text_is_kept(page, story):
    page.goto(story.url)
    send(page, "dragon " * 600)
    expect(page.get_by_role("alert")).to_contain_text("do not fit the context of 512")
    expect(page.get_by_role("textbox")).to_have_value("dragon " * 600)
    expect(page.get_by_role("log")).to_be_empty()


def test_it_asks_for_the_key_and_works_under_a_prefix(page):
    app = create_app(trine.Model.load(STORY_MODEL, device="cpu"), api_key="secret")
    with in_thread(Starlette(routes=[Mount("/tales", app)])) as server:
        page.goto(f"{server.url}/tales")
        for key, message in [("wrong", "needs an API key"), ("secret", "is wrong")]:
            expect(page.get_by_role("alert")).to_contain_text(message)
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
        page.get_by_label("Max tokens").fill("4")
        send(page, "Once")
        expect(page.locator("#speed")).to_contain_text("4 tokens")
