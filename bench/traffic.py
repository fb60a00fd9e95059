"""`python -m bench traffic`: what the CUDA kernels move and launch, counted by the emulator."""

from argparse import Namespace
from dataclasses import asdict, dataclass

import torch

from bench import contestants, report
from bench.cases import Case
from bench.data import dtype_of, gradients, shapes_of, with_gradients
from tests.simt import ARCHITECTURES, Launch, Run, emulated_cuda


@dataclass
class Traffic:
    """One direction's counts. Passes are in units of the input's size."""

    passes: float
    workspace: float  # and parameters
    launches: list[Launch]


def _traffic(run: Run, case: Case, tensors: list[torch.Tensor]) -> Traffic:
    large = {t.data_ptr(): t for t in tensors if t.shape == case.workload.shape}
    own = sum(run.bytes_read(tensor) + run.bytes_written(tensor) for tensor in large.values())
    return Traffic(
        own / case.tensor_bytes, (run.bytes_moved - own) / case.tensor_bytes, run.kernels
    )


def count(case: Case, architecture: str, sampled_blocks: int | None) -> tuple[Traffic, Traffic]:
    """Forward and backward. The tensors are never filled, so any size costs little memory."""
    tensors = {
        name: case.empty("cpu")
        if shape == case.workload.shape
        else torch.empty(shape, dtype=dtype_of(case, name))
        for name, shape in shapes_of(case.workload).items()
    }
    inputs = list(with_gradients(tensors).values())
    dy = case.empty("cpu")
    with emulated_cuda(architecture, sampled_blocks=sampled_blocks) as forward:
        outputs = contestants.ours(case.workload)(tensors)
    with emulated_cuda(architecture, sampled_blocks=sampled_blocks) as backward:
        results = gradients(outputs, tensors, dy)
    return _traffic(forward, case, [*inputs, *outputs]), _traffic(
        backward, case, [*inputs, *outputs, dy, *results]
    )


def _plan(launches: list[Launch]) -> str:
    return ", ".join(
        f"{launch.kernel.partition('<')[0].rpartition('::')[2]} {launch.blocks}x{launch.threads}"
        + (f" {launch.shared_bytes // 1024}K" if launch.shared_bytes > 4096 else "")
        for launch in launches
    )


def run(cases: list[Case], options: Namespace) -> None:
    sample = None if options.all_blocks else max(options.sample, 3)
    card = ARCHITECTURES[options.arch]
    print(f"Counts, not times: the emulator as {options.arch} with {card.multiprocessors} SMs.")
    if sample:
        print(f"Passes are scaled from {sample} blocks of each launch; --all-blocks counts all.")
    print("Each pair is forward + backward. A launch is blocks x threads and its shared memory.\n")
    print(f"{report.CASE_HEADER}{'passes':<13}{'workspace':>9}{'launches':>10}   plan")
    rows = []
    for case in cases:
        forward, backward = count(case, options.arch, sample)
        share = (forward.workspace + backward.workspace) / (forward.passes + backward.passes)
        print(
            f"{report.describe(case)}{forward.passes:4.2f} + {backward.passes:4.2f}  {share:9.1%}"
            f"{len(forward.launches):6} + {len(backward.launches)}   "
            f"{_plan(forward.launches)} | {_plan(backward.launches)}",
            flush=True,
        )
        rows.append(
            {"case": asdict(case), "forward": asdict(forward), "backward": asdict(backward)}
        )
    if options.json:
        content = {"architecture": options.arch, "sampled_blocks": sample, "counts": rows}
        report.write_json(options.json, content)
