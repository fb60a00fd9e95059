"""`python -m bench`: the timed comparison."""

import itertools
import time
from argparse import Namespace
from collections.abc import Iterator

import torch

from bench import report, timing
from bench.cases import Case
from bench.chart import write_chart
from bench.data import Data
from bench.measure import Result, measure


def announce(device: torch.device, rounds: int) -> dict[str, object]:
    """Prepares the process for timing, and says what the figures will stand for."""
    facts = report.environment(device) | {"rounds": rounds}
    print(", ".join(f"{name} {value}" for name, value in facts.items()))
    if device.type == "cpu":
        facts["freed_memory_kept"] = kept = timing.keep_freed_memory()
        print(
            "glibc is told to keep freed memory, so that page faults do not hide the kernels."
            if kept
            else "The allocator could not be told to keep freed memory: times include page faults."
        )
    return facts


def _results(cases: list[Case], device: torch.device, options: Namespace) -> Iterator[Result]:
    deadline = time.monotonic() + options.time_limit
    done = 0
    for workload, own in itertools.groupby(cases, lambda case: case.workload):
        try:
            data = Data(workload, device)
            for case in own:
                if time.monotonic() > deadline:
                    print(f"Out of time: {len(cases) - done} cases were not run.")
                    return
                done += 1
                for result in measure(case, data, device, options.rounds, options.compile):
                    print(f"{report.row(result)}  [{done}/{len(cases)}]", flush=True)
                    yield result
            del data
        except torch.OutOfMemoryError:
            if device.type == "cuda":
                torch.cuda.synchronize()  # allocations also fail after a kernel's fault
            print(f"{workload.name}: skipped, it does not fit in the device's memory")


def run(cases: list[Case], options: Namespace) -> None:
    device = torch.device(options.device)
    facts = announce(device, options.rounds)
    print(f"\n{report.HEADER}")
    results = []
    for result in _results(cases, device, options):
        results.append(result)
        if options.json:  # after every case, so that an interrupted run keeps its figures
            report.write_json(options.json, report.as_json(results, facts))
    if not results:
        raise SystemExit("bench: no case was measured")
    print(f"\n{report.summary(results)}")
    if options.chart:
        write_chart(options.chart, results, facts)
