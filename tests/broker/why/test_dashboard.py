"""The dashboard's data, and its page in a real browser."""

import functools
import http.server
import importlib
import os
import shutil
import threading
from importlib.resources import files
from urllib.parse import urlencode

import pytest

from keyshared import HashRing
from keyshared.broker.http import dashboard, overview, pictures
from tests.broker.server import running_broker
from tests.broker.why.scene import Scene, call, token_flags, token_for

IS_CI = os.environ.get("CI") == "true"
playwright = (importlib.import_module if IS_CI else pytest.importorskip)("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=20_000)

HOSTILE = '<img src=x onerror="document.title=1"><script>document.title=1</script>'

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if IS_CI else pytest.skip)("needs chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        yield page
    assert not faults


def visit(page, scene):
    topic = scene.topic if "://" in scene.topic else f"persistent://public/default/{scene.topic}"
    page.goto(f"{scene.broker.http_url}/#{urlencode({'topic': topic})}")


def test_every_static_file_is_served():
    found = {path.name for path in (files("keyshared.broker.http") / "static").iterdir()}
    assert found == {name for name, _ in dashboard.FILES.values()}


def test_the_picture_is_the_ring(scene):
    key, *_ = scene.drain()
    picture, ring = scene.picture(), HashRing()
    ring.add("old")
    ring.add("new")
    names = [consumer["name"] for consumer in picture["consumers"]]
    assert sorted((start, end, names[index]) for start, end, index in picture["ring"]) == sorted(
        (span.start, span.end, name) for name, spans in ring.ranges().items() for span in spans
    )
    [draining], [waiting] = picture["draining"], picture["waiting"]
    assert (draining["key"], draining["holder"], draining["owner"]) == (key, "old", "new")
    assert (waiting["key"], waiting["entries"], waiting["cause"]) == (key, 3, "draining")


def test_the_data_is_bounded(shared_broker):
    with Scene(shared_broker) as scene:
        client = scene.client()
        for number in range(overview.TOPICS_SHOWN + 5):
            client.produce(f"many-{number}", producer_id=number)
        listed = scene.get("topics", filter="/MANY-")
        assert (listed["matches"], len(listed["rows"])) == (105, overview.TOPICS_SHOWN)

        for number in range(pictures.CONSUMERS_SHOWN + 2):
            client.subscribe(scene.topic, "work", 3, consumer_id=number, consumer_name=f"c{number}")
        producer = scene.producer()
        producer.write(b"".join(producer.send_frame(ordering_key=b"%d" % n) for n in range(300)))
        for _ in range(300):
            producer.reply()
        picture = scene.picture()
        assert len(picture["consumers"]) == pictures.CONSUMERS_SHOWN
        assert -1 in {owner for *_, owner in picture["ring"]}
        assert [row["key"] for row in picture["waiting"]] == list("012345")
        assert not picture["waiting"][0]["is_exact"]


def test_the_page_is_live_and_works_by_keyboard(page, scene):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    key, old, _, held = scene.drain()
    scene.send_batch("x", "y")
    visit(page, scene)
    expect(page.get_by_role("table", name="Draining keys")).to_contain_text(f"{key}oldnew10 min")
    expect(page.locator(".ring path")).to_have_count(3)
    expect(page.locator(".subscription")).to_contain_text("Mixed batches: producer 'raw'")

    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.keyboard.type(f"{key}\n")
    expect(page.locator(".summary")).to_contain_text("'old' must ack what it holds before 'new'")

    chosen = page.locator("nav [aria-current=true]")
    chosen.focus()
    old.ack(*held)
    expect(page.locator(".subscription")).to_contain_text("No key is draining.")
    expect(chosen).to_be_focused()
    assert all(url.startswith(scene.broker.http_url + "/") for url in requests)


def test_names_and_keys_stay_text(page, shared_broker):
    with Scene(shared_broker, f"persistent://public/default/../{HOSTILE}#?&", HOSTILE) as scene:
        scene.join(HOSTILE, permits=0)
        scene.send(HOSTILE, producer_name=HOSTILE.encode())
        scene.send(b"\xff\x00", 2)
        visit(page, scene)
        expect(page.locator("#topic-name")).to_have_text(scene.topic)
        expect(page.locator(".subscription h3")).to_have_text(HOSTILE)
        page.locator("button.key").first.press("Enter")
        expect(page.locator(".summary")).to_contain_text(f"Key '{HOSTILE}' has 1 message waiting")
        page.locator("button.key").last.click()
        expect(page.locator(".summary")).to_contain_text(r"Key b'\xff\x00' has 2 messages waiting")
        assert page.locator("main img, main script").count() == 0
        assert page.title() == "keyshared"


def test_a_token_is_asked_for_and_a_lost_broker_is_noticed(page, tmp_path):
    boss, clerk = token_for("boss"), token_for("clerk")
    with (
        running_broker(tmp_path, *token_flags(tmp_path)) as broker,
        Scene(broker, "orders", token=boss) as orders,
        Scene(broker, "salaries", token=boss) as salaries,
        Scene(broker, "outbox", token=boss) as outbox,
    ):
        for scene in orders, salaries, outbox:
            scene.join("c", permits=0)
            scene.send("a")
        orders.admin("POST", "permissions/clerk", ["consume"])
        outbox.admin("POST", "permissions/clerk", ["produce"])
        for route in "topics", "topic", "why":
            for token in None, "wrong", token_for("boss", exp=1):
                assert call(broker, f"/keyshared/{route}?topic=orders", token=token)[0] == 401
        for route in "topic", "why":
            for topic in "salaries", "outbox", "absent":
                assert call(broker, f"/keyshared/{route}?topic={topic}", token=clerk)[0] == 403

        page.goto(broker.http_url)
        page.get_by_label("Token").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.locator("#sign-in")).to_contain_text("the token is not valid")
        page.get_by_label("Token").fill(clerk)
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_have_text("Live, as clerk")
        expect(page.locator("nav button")).to_have_text(["orders"])
        expect(page.locator("#totals")).to_contain_text("Topics2Consumers2Backlog2")
        assert "salaries" not in page.content()
        assert clerk not in page.url

        broker.kill()
        expect(page.locator("#gone")).to_contain_text("The broker is not answering.")
        broker.start()
        expect(page.locator("#gone")).to_be_hidden()
        page.get_by_role("button", name="Forget token").click()
        assert "orders" not in page.locator("body").inner_text()


@pytest.fixture
def other_origin(tmp_path):
    (tmp_path / "index.html").write_text("<!doctype html><title>elsewhere</title><body>")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_page_from_elsewhere_can_neither_read_nor_change(browser, scene, other_origin):
    scene.join("c", permits=0)
    scene.send("a")
    url = scene.broker.http_url
    skip_all = f"{url}/admin/v2/persistent/public/default/{scene.topic}/subscription/work/skip_all"
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(other_origin)
        outcomes = page.evaluate(
            """async ([url, change]) => {
                const tried = (request) => request.then((it) => it.text(), () => "refused");
                const loaded = (tag, fields) => new Promise((done) => document.body.append(
                    Object.assign(document.createElement(tag), fields, {
                        onload: () => done("loaded"), onerror: () => done("refused")})));
                await loaded("iframe", {src: url});
                return [
                    await tried(fetch(`${url}/keyshared/topics`)),
                    await tried(fetch(change, {method: "POST"})),
                    await tried(fetch(change, {method: "POST", mode: "no-cors"})),
                    await loaded("script", {src: `${url}/keyshared/topics`}),
                ];
            }""",
            [url, skip_all],
        )
        assert outcomes == ["refused"] * 4
        assert page.frames[1].locator("#totals").count() == 0
        page.set_content(f'<form method="post" action="{skip_all}"><button>Go</button></form>')
        with page.expect_response(skip_all) as posted:
            page.get_by_role("button").click()
        assert posted.value.status == 403
    assert scene.why("a")["waiting"] == 1
    assert call(scene.broker, skip_all.removeprefix(url), "POST")[0] == 204
    assert scene.why("a")["waiting"] == 0
