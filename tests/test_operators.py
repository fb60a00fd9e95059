"""The native operators, called directly: they check for themselves, and agree with their fakes."""

import pytest
import torch

import fastnorm  # noqa: F401  (registers the operators)
from tests.checks import each_layout, leaf, random
from tests.test_layouts import VIEWS

ops = torch.ops.fastnorm


def forward_arguments(device):
    vector = torch.ones(4, device=device)
    return {
        "x": random((2, 4, 3, 3), device),
        **{name: vector.clone() for name in ("weight", "bias", "running_mean", "running_var")},
        "batches": None,
        "gathered": None,
        "groups": 4,
        "across_batch": True,
        "frozen": False,
        "momentum": 0.1,
        "eps": 1e-5,
        "float_output": False,
    }


def backward_arguments(device):
    x = random((2, 4, 3, 3), device)
    return {
        "dy": torch.randn_like(x),
        "x": x,
        "weight": torch.ones(4, device=device),
        "statistics": torch.ones(2, 2, 4, device=device),
        "total_sums": None,
        "groups": 2,
        "across_batch": False,
        "frozen": False,
        "needs_dx": True,
        "dweight_dtype": torch.float32,
        "dbias_dtype": None,
        "needs_local_sums": False,
    }


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


BAD_FORWARD = [
    ("x", lambda x: x.flatten(), "at least 2 dimensions"),
    ("x", lambda x: x.double(), "input has dtype Double"),
    ("x", lambda x: x[:, :0], "cannot be divided"),
    ("x", freed, "freed"),
    ("groups", lambda _: 3, "cannot be divided"),
    ("groups", lambda _: 0, "cannot be divided"),
    ("groups", lambda _: -(2**62), "cannot be divided"),
    ("weight", lambda w: w[:3], r"weight has shape \[3\], expected \[4\]"),
    ("bias", lambda b: b.long(), "bias has dtype Long"),
    ("running_var", lambda _: None, "both"),
    ("running_var", lambda v: v[None], "running_var has shape"),
    ("running_var", lambda v: v[:1].expand(4), "expanded"),
    ("batches", lambda _: torch.zeros(2, dtype=torch.int64), "num_batches_tracked"),
    ("gathered", lambda _: torch.zeros(2, 3, 4), "gathered"),
    ("gathered", lambda _: torch.zeros(0, 4, 4), "gathered"),
]


@pytest.mark.parametrize(("name", "spoil", "message"), BAD_FORWARD)
def test_forward_refuses_before_it_writes(backend, name, spoil, message):
    arguments = forward_arguments(backend.device)
    arguments[name] = spoil(arguments[name])
    with pytest.raises(RuntimeError, match=message):
        ops.channel_norm_(**arguments)
    assert arguments["running_mean"].eq(1).all()


BAD_BACKWARD = [
    ("dy", lambda dy: dy[:1], "grad_output has shape"),
    ("dy", lambda dy: dy.half(), "grad_output has dtype"),
    ("statistics", lambda s: s[:1], "statistics has shape"),
    ("statistics", lambda s: s.half(), "statistics has shape"),
    ("statistics", lambda s: s.transpose(0, 1), "contiguous"),
    ("statistics", lambda s: s.new_ones(17)[1:].view(2, 2, 4), "aligned"),
    ("dweight_dtype", lambda _: torch.int8, "gradient has dtype"),
    ("total_sums", lambda _: torch.zeros(5, 2), "across the batch"),
]


@pytest.mark.parametrize(("name", "spoil", "message"), BAD_BACKWARD)
def test_backward_refuses(backend, name, spoil, message):
    arguments = backward_arguments(backend.device)
    arguments[name] = spoil(arguments[name])
    with pytest.raises(RuntimeError, match=message):
        ops.channel_norm_backward(**arguments)


@each_layout
@pytest.mark.parametrize("view", [None, *VIEWS])
def test_the_fakes_agree_with_the_kernels(device, layout, view):
    x = random((4, 6, 5, 8), device, torch.bfloat16, layout)
    x = VIEWS[view](x) if view else x
    weight = random(x.shape[1], device)
    tests = ("test_schema", "test_faketensor", "test_autograd_registration")
    forward = (leaf(x), leaf(weight), None, None, None, 2, False, 1e-5, True)
    torch.library.opcheck(ops.channel_norm, forward, test_utils=tests)
    y, statistics = (result.detach() for result in ops.channel_norm(*forward))
    backward = (y, x, weight, statistics, None, 2, False, False, True, torch.float32, None, False)
    torch.library.opcheck(ops.channel_norm_backward, backward, test_utils=tests[:2])


BAD_LAYER = [
    ({"dimensions": 4}, "no 4 dimensions"),
    ({"dimensions": -1}, "no -1 dimensions"),
    ({"dimensions": 2}, r"weight has shape \[5\], expected \[20\]"),
    ({"dimensions": 0}, r"weight has shape \[5\], expected \[4\]"),
    ({"x": torch.ones(2, 4, 5, dtype=torch.int32)}, "input has dtype Int"),
]


@pytest.mark.parametrize(("change", "message"), BAD_LAYER)
def test_layer_norm_refuses(backend, change, message):
    arguments = {"x": torch.ones(2, 4, 5), "weight": torch.ones(5), "dimensions": 1} | change
    x, weight = arguments["x"].to(backend.device), arguments["weight"].to(backend.device)
    with pytest.raises(RuntimeError, match=message):
        ops.layer_norm(x, weight, None, arguments["dimensions"], True, 1e-5, False)


def test_layer_norm_backward_refuses_other_statistics(backend):
    x = random((2, 4, 5), backend.device)
    with pytest.raises(RuntimeError, match=r"statistics has shape \[7, 4\]"):
        ops.layer_norm_backward(x, x, None, x.new_ones(7, 4), 1, True, True, None, None)


@each_layout
@pytest.mark.parametrize("dimensions", [0, 1, 2])
@pytest.mark.parametrize("view", [None, "sequence_major", "cropped"])
def test_the_layer_fakes_agree_with_the_kernels(device, layout, dimensions, view):
    x = random((4, 6, 5, 8), device, torch.bfloat16, layout)
    x = VIEWS[view](x) if view else x
    tests = ("test_schema", "test_faketensor", "test_autograd_registration")
    forward = (leaf(x), None, None, dimensions, True, 1e-5, True)
    torch.library.opcheck(ops.layer_norm, forward, test_utils=tests)
    y, statistics = (result.detach() for result in ops.layer_norm(*forward))
    backward = (y, x, None, statistics, dimensions, True, True, torch.float32, torch.bfloat16)
    torch.library.opcheck(ops.layer_norm_backward, backward, test_utils=tests[:2])
