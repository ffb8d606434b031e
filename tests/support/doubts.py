"""Follow the remedy of a refusal that names `--accept`."""

import os

import pytest

import streamvit


def accepting(name, source, output="out/", **options):
    """The refusal's text, and the report of the same job with the doubt accepted.

    `test_doubts.py` checks that some test calls this for every doubt, with its name spelled out.
    """
    before = sorted(os.listdir())
    with pytest.raises(streamvit.Error, match=f"--accept {name}[ .]") as refusal:
        streamvit.convert(source, output, **options)
    assert refusal.value.kind == "doubt"
    assert sorted(os.listdir()) == before

    options["accept"] = [*options.get("accept", ()), name]
    report = streamvit.convert(source, output, **options)
    assert any(warning in str(refusal.value) for warning in report.warnings)
    return str(refusal.value), report
