"""Finds things on Studio's page."""

from tests.server.servers import until

REFUND = {"messages": [("user", "I want a refund.")]}


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def status(page):
    return page.locator("h1 .status")


def rows(page):
    return page.locator(".rows a")


def question(page, thread):
    return page.locator(".question").filter(has=page.get_by_role("link", name=thread, exact=True))


def got(script, thread):
    return until(lambda: script.state("waits", thread).values.get("got"))


def say(page, text):
    page.get_by_label("Say something").fill(text)
    page.keyboard.press("Enter")


def said(page, role):
    return page.locator(f"[data-role={role}]:not(.queued) .said")
