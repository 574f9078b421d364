"""Debian's Chromium, headless, for pages on loopback.

With TEST_BROWSER=firefox it is Debian's firefox-esr, which needs a geckodriver on the PATH. Drivers
are named by their paths, so Selenium Manager never runs.
"""

import os
import shutil

from selenium import webdriver

DESKTOP, PHONE = (1280, 900), (375, 700)
_FIREFOX_OFF = (
    "app.normandy.enabled",
    "app.update.auto",
    "browser.region.update.enabled",
    "browser.safebrowsing.malware.enabled",
    "browser.safebrowsing.phishing.enabled",
    "datareporting.healthreport.uploadEnabled",
    "datareporting.policy.dataSubmissionEnabled",
    "extensions.update.enabled",
    "media.gmp-manager.updateEnabled",
    "network.captive-portal-service.enabled",
    "network.connectivity-service.enabled",
    "toolkit.telemetry.enabled",
    "toolkit.telemetry.unified",
)


def start():
    return {"chromium": chromium, "firefox": firefox}[os.environ.get("TEST_BROWSER", "chromium")]()


def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location, driver = shutil.which("chromium") or "", shutil.which("chromedriver")
    assert options.binary_location and driver, "Chromium is not installed: run scripts/test"
    for argument in (
        "--headless=new",
        "--no-sandbox",  # it cannot have one as root or in a container
        "--disable-dev-shm-usage",
        "--disable-gpu",
        "--disable-background-networking",
        "--disable-component-update",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--window-size=1400,1100",
    ):
        options.add_argument(argument)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


def firefox():
    options = webdriver.FirefoxOptions()
    binary, driver = shutil.which("firefox-esr"), shutil.which("geckodriver")
    assert binary and driver, "firefox-esr and geckodriver must be on the PATH"
    options.binary_location, options.enable_bidi = binary, True
    options.add_argument("--headless")
    for name in _FIREFOX_OFF:
        options.set_preference(name, False)
    options.set_preference("network.proxy.type", 0)
    options.set_preference("network.dns.disabled", True)
    return webdriver.Firefox(options, webdriver.FirefoxService(driver))


def resize(browser, width, height):
    """Of the page itself: neither browser lets a window be as narrow as a phone."""
    size = {"width": width, "height": height}
    if browser.name == "firefox":
        browser.browsing_context.set_viewport(context=browser.current_window_handle, viewport=size)
    else:
        metrics = size | {"deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)


def console(browser):
    """What the page has logged since the last call. Only Chromium's driver keeps that."""
    return [] if browser.name == "firefox" else browser.get_log("browser")
