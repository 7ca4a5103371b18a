"""The `safetrain_guard` fixture. Pytest loads this module in every run, so it imports torch only when asked."""

from collections.abc import Generator, Iterator

import pytest

from .findings.report import Report


@pytest.fixture
def safetrain_guard() -> Iterator[Report]:
    """Audit every step of the test, and fail it on any finding, repairable ones too."""
    from .rules.doors import start_watching
    from .rules.session import Session

    with Session(stops=False, on_finding=lambda finding: None) as session:
        session.audits_every_step = True
        start_watching(session)
        yield session.report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Failing here, not at the fixture's teardown, makes it a failure of the test and not an error."""
    try:
        return (yield)
    finally:
        report = getattr(item, "funcargs", {}).get("safetrain_guard")
        if report is not None and report.findings:
            pytest.fail(f"{report}\n\n{report.summary(training=False)}", pytrace=False)
