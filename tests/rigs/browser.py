"""Debian's Chromium, headless, for pages on loopback."""

import shutil

from selenium import webdriver


def chromium(width=1280, height=900):
    options = webdriver.ChromeOptions()
    options.binary_location, driver = shutil.which("chromium") or "", shutil.which("chromedriver")
    assert options.binary_location and driver, "Chromium is not installed: run scripts/test"
    for argument in (
        "--headless=new",
        "--no-sandbox",  # it cannot have one as root or in a container
        "--disable-dev-shm-usage",
        "--disable-gpu",
        "--disable-background-networking",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        f"--window-size={width},{height}",
    ):
        options.add_argument(argument)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(driver))
