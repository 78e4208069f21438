"""The progress bar's remaining time."""

from contextlib import closing

from kerjepa_core.run.monitor import Monitor


def test_a_timed_run_shows_what_is_left_of_its_budget():
    with closing(Monitor(True, 0.5, None, 0, minutes=10)) as monitor:
        assert "05:00 left" in str(monitor.bar)
        monitor.set_progress(0.75)
        assert "02:30 left" in str(monitor.bar)
