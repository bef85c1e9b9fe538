"""The playground in headless Chromium, as a user works it."""

import json
import os
import shutil
from contextlib import contextmanager

import pytest
from selenium.webdriver import Chrome, ChromeOptions, ChromeService, Keys
from selenium.webdriver.common.by import By

from tests.support.engines import wait_until

HEADLESS = ["--headless", "--disable-gpu", "--disable-dev-shm-usage", "--force-prefers-reduced-motion"]
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    """Both paths are given, or selenium would look for a download."""
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("needs chromium and chromedriver")
    options = ChromeOptions()
    options.binary_location = binary
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    for argument in (*HEADLESS, *OFFLINE, *as_root):
        options.add_argument(argument)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with Chrome(options, ChromeService(driver)) as browser:
        yield browser


class Page:
    def __init__(self, browser):
        self.browser = browser
        self.expected_failures = []  # Chromium logs each failed request by itself: these are words of such lines
        self._requests = []

    def find(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def find_all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        """Of the elements that can be seen."""
        visible = "[...document.querySelectorAll(arguments[0])].filter((each) => each.checkVisibility())"
        return self.browser.execute_script(f"return {visible}.map((each) => each.textContent)", selector)

    def wait_for(self, selector, text=""):
        wait_until(lambda: any(text in each for each in self.texts(selector)), seconds=120)

    def resize(self, width, height):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def prefer(self, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def unfold(self, name):
        field = self.find(f"[name={name}]")
        if not field.is_displayed():
            self.find(f"details:has([name={name}]) summary").click()
        return field

    def set(self, **settings):
        for name, value in settings.items():
            field = self.unfold(name)
            if field.tag_name == "select":
                field.send_keys(value)
            else:  # in one piece, as a paste: each key would cost a frame
                self.browser.execute_script("arguments[0].value = ''; arguments[0].focus()", field)
                self.browser.execute_cdp_cmd("Input.insertText", {"text": str(value)})

    def send(self, text):
        self.find("#prompt").send_keys(text, Keys.ENTER)

    def settle(self):
        self.wait_for("#send")

    def ask(self, text):
        self.send(text)
        self.settle()

    def press(self, selector):
        self.find_all(selector)[-1].click()
        self.settle()

    def requests(self):
        """All that the page has tried, blocked ones too."""
        for entry in self.browser.get_log("performance"):
            event = json.loads(entry["message"])["message"]
            if event["method"] == "Network.requestWillBeSent":
                self._requests.append(event["params"]["request"])
        return self._requests

    def last_body(self):
        return json.loads([each for each in self.requests() if each["method"] == "POST"][-1]["postData"])


@contextmanager
def visit(browser, url, ready="#load"):
    """Whatever is done there, no request may go to another origin, and the console may show no complaint."""
    for log in ("browser", "performance"):
        browser.get_log(log)
    page = Page(browser)
    page.resize(1280, 1400)
    try:
        browser.get(url)
        page.wait_for(ready, " ")
        yield page
    finally:
        browser.get("about:blank")
    addresses = {request["url"] for request in page.requests()}
    assert f"{url}/playground/main.js" in addresses
    assert [each for each in addresses if not each.startswith((f"{url}/", "data:"))] == []
    complaints = [entry for entry in browser.get_log("browser") if entry["level"] in ("SEVERE", "WARNING")]
    expected = page.expected_failures
    assert [
        each
        for each in complaints
        if each["source"] != "network" or not any(word in each["message"] for word in expected)
    ] == []
