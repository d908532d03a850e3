"""A pytest plugin that runs the lessons first, and prints what each one showed in place of a dot.

What a test showed travels with its report, and is printed only if the whole test passed.
"""

import inspect
import textwrap

import pytest

from examplekit.cases import labelled


class Story:
    def __init__(self, config):
        self.config = config
        self.heading = None

    @pytest.fixture
    def reproduce_and_fix(self, request):
        """Runs a case of `broken.py`, and asserts that it fails as described and its fix holds."""

        def run(case):
            trial = case.run()
            _, _, fix, _ = case.parts()
            title = f"{case.name}: {case.summary}"
            lines = [title, *trial.failure, labelled("fix", fix), *trial.proof]
            request.node.user_properties.append(("story", "\n".join(lines)))

        return run

    def pytest_collection_modifyitems(self, items):
        items.sort(key=lambda item: item.get_closest_marker("lesson") is None)
        for item in items:
            if item.get_closest_marker("lesson"):
                item.user_properties.append(("heading", item.path.parent.name))
                # A test that runs no case says in its docstring what it proves.
                proves = inspect.getdoc(item.function) or item.name
                item.user_properties.append(("story", textwrap.fill(proves, 100)))

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self, report):
        category, letter, word = yield
        return category, "" if ends_a_lesson(report) else letter, word

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        terminal = self.config.pluginmanager.get_plugin("terminalreporter")
        if terminal is None or not ends_a_lesson(report):
            return
        properties = dict(report.user_properties)
        if properties["heading"] != self.heading:
            self.heading = properties["heading"]
            terminal.write_sep("=", self.heading, bold=True)
        if report.passed:
            terminal.write_line(properties["story"] + "\n")
        else:
            terminal.write_line(f"{report.outcome.upper()}: {report.head_line}\n", red=True)


def ends_a_lesson(report):
    return report.when == "call" and "heading" in dict(report.user_properties)
