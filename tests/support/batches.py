"""Batch files, and runs of them."""

import json
from pathlib import Path

from typer.testing import CliRunner

from streamvit.cli.commands import app


def write_jobs(jobs, defaults=None, path="jobs.toml"):
    def table(heading, options):
        return [heading, *(f"{key} = {json.dumps(value)}" for key, value in options.items())]

    lines = table("[defaults]", defaults or {})
    lines += [line for job in jobs for line in table("[[job]]", job)]
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("\n".join(lines))
    return path


def batch(path="jobs.toml", *options):
    """The report, or the message of a refusal."""
    result = CliRunner().invoke(app, ["batch", path, "--json", *options], catch_exceptions=False)
    if result.exit_code == 2:
        return result.stderr
    report = json.loads(result.stdout)
    assert result.exit_code == bool(report["failed"])
    return report


def statuses(report):
    return {job["output"]: job["status"] for job in report["jobs"]}


def files_in(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file()
    }
