"""Programs whose bound and waits are known, watched with events and with CUPTI."""

import judges
from harness import Check, printed

BOUNDS = {"device": "device", "launch": "launch", "input": "input", "hidden-input": "device"}


def keep(check: Check, mode: str, own: dict, report: dict) -> dict:
    device = {name: it for name, it in judges.device(report).items() if name != "steps"}
    check.figures[mode] = {"program": own, "device": device, "waits": report["device_waits"]}
    return device


def bound(check: Check, name: str) -> None:
    for mode in judges.SOURCES:
        output, report = check.watch(check.python("bounds.py", name), mode=mode)
        own = printed(output)
        check.note(f"{mode}: {keep(check, mode, own, report)['bound']}")
        check.judge(judges.verdict(report, BOUNDS[name]), mode)
        if name in ("device", "input"):
            check.judge(judges.readings(report, own, is_busy=name == "device"), mode)


def waits(check: Check) -> None:
    for mode in judges.SOURCES:
        output, report = check.watch(check.python("bounds.py", "waits"), mode=mode)
        own = printed(output)
        check.note(f"{mode}: {keep(check, mode, own, report)['measured']['waits']} waits")
        check.judge(judges.waits(report, own), mode)
