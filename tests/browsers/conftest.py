"""Starts Firefox and WebKit through WebDriver. Playwright can drive only its own builds of them."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest


def program(*names):
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        refuse = pytest.fail if os.environ.get("DS4_REQUIRE_BROWSERS") else pytest.skip
        refuse(f"{names[0]} is not installed")
    return path


# Selenium is imported late, so that a run which leaves these tests out does not pay for it.
@contextmanager
def firefox(home):
    from selenium import webdriver

    options = webdriver.FirefoxOptions()
    options.binary_location = program(
        "firefox", "firefox-esr", "/Applications/Firefox.app/Contents/MacOS/firefox"
    )
    options.add_argument("-headless")
    # geckodriver itself turns off updates, telemetry, Safe Browsing and the captive portal check.
    options.set_preference("network.dns.disabled", True)
    service = webdriver.FirefoxService(program("geckodriver"), env=os.environ | {"HOME": str(home)})
    with webdriver.Firefox(options, service) as driver:
        yield driver


@contextmanager
def webkit(home):
    from selenium import webdriver

    executable = program("WebKitWebDriver")
    # WebKitGTK has no headless mode. Xvfb picks a free display and prints its number.
    command = [program("Xvfb"), "-displayfd", "1", "-screen", "0", "1280x900x24"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as screen:
        try:
            display = f":{screen.stdout.readline().strip()}"
            env = os.environ | {"HOME": str(home), "DISPLAY": display}
            env["WEBKIT_DISABLE_COMPOSITING_MODE"] = "1"
            with webdriver.WebKitGTK(
                service=webdriver.WebKitGTKService(executable, env=env)
            ) as driver:
                yield driver
        finally:
            screen.terminate()


@pytest.fixture(params=[firefox, webkit])
def driver(request, tmp_path):
    with request.param(tmp_path) as driver:
        driver.set_window_size(1280, 900)
        yield driver
