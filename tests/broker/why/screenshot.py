"""Makes docs/dashboard.png: python -m tests.broker.why.screenshot [FILE [light|dark]]"""

import contextlib
import random
import shutil
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from keyshared import HashRing
from tests.broker.server import running_broker
from tests.broker.why.scene import Scene

OTHER_TOPICS = {"payments": 90, "shipments": 25, "stock-levels": 160, "audit-log": 240, "emails": 8}


def work(consumer):
    if messages := consumer.unread():
        consumer.ack(*(message.id for message in messages))
        consumer.flow(len(messages))


def main(path="docs/dashboard.png", scheme="light"):
    """billing-2 has hung, and billing-4 has joined since."""
    dice, ring = random.Random(1), HashRing()
    customers = [f"customer-{number}" for number in dice.sample(range(1000, 9999), 60)]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        broker = stack.enter_context(running_broker(folder))
        orders = stack.enter_context(Scene(broker, "orders", "billing"))
        workers = {
            f"billing-{n}": orders.join(f"billing-{n}", 15 if n == 2 else 1000) for n in (1, 2, 3)
        }
        for name in workers:
            ring.add(name)
        hung = [key for key in customers if ring.select(key) == "billing-2"]
        for age, key in enumerate(customers):
            orders.send(key, age=420 - 4 * age)
        workers.pop("billing-2").receive(min(15, len(hung)))
        workers["billing-4"] = orders.join("billing-4")
        ring.add("billing-4")
        draining = next(key for key in hung if ring.select(key) == "billing-4")
        orders.send(draining, 12, age=290)
        others = {stack.enter_context(Scene(broker, name)): n for name, n in OTHER_TOPICS.items()}
        consumers = [*workers.values(), *(scene.join("worker") for scene in others)]

        driver = stack.enter_context(sync_playwright())
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1400, "height": 700}, color_scheme=scheme)
        page.goto(broker.http_url)
        for _ in range(12):
            for key in dice.sample(customers, 30):
                orders.send(key, dice.randint(1, 9))
            for scene, count in others.items():
                scene.send("any", count)
            for consumer in consumers:
                work(consumer)
            page.wait_for_timeout(200)
        page.wait_for_timeout(1200)
        page.get_by_role("button", name=draining).first.click()
        page.wait_for_selector(".summary")
        page.locator("#why-key").blur()
        page.mouse.move(0, 0)
        page.screenshot(path=path, full_page=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
