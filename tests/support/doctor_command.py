import json

from tests.support.commands import kvrelay


def doctor(*flags, ok=True, **variables):
    """Runs `kvrelay doctor`, and returns its findings by name."""
    run = kvrelay("doctor", "--json", *flags, **variables)
    assert run.returncode == (0 if ok else 1), run.stdout + run.stderr
    report = json.loads(run.stdout)
    assert (report["format"], report["version"], report["ok"]) == ("kvrelay-doctor", 1, ok)
    return {finding["name"]: finding for finding in report["findings"]}
