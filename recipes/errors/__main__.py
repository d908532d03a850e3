"""Run every entry, and write docs/errors.md from what they show."""

from .page import PAGE, rewritten

if __name__ == "__main__":
    PAGE.write_text(rewritten(PAGE.read_text("utf-8")), encoding="utf-8")
