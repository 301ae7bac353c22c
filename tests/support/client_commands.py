"""Runs `attack-client` in the test's process against a `Deployment`, which saves the imports of a new process."""

from unittest.mock import patch


def run_client(deployment, *arguments, **options):
    return deployment.run_client_cli(*arguments, in_process=True, **options)


def run_client_without_report(deployment, *arguments, **options):
    """For tests that do not read report.html, whose figures take most of a small run's time."""
    with patch("attack_client.report.page.write_report"):
        return run_client(deployment, *arguments, **options)
