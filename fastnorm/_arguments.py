"""Checks of the functions' arguments. Each raises the exception type that stock raises."""

import numbers
from typing import Literal

import torch
from torch import Tensor

OutDtype = torch.dtype | Literal["input"] | None

_HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (torch.float32, *_HALVES, torch.float64)


def is_nested(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_nested


def check_input(input: Tensor, name: str = "input") -> None:
    if not isinstance(input, Tensor):
        raise TypeError(f"{name} must be a Tensor, got {type(input).__name__}")
    if input.dtype not in _FLOATS:
        raise NotImplementedError(
            f"{name} has dtype {input.dtype}, expected float32, float16, bfloat16 or float64"
        )
    if input.layout is not torch.strided or input.is_nested:
        raise NotImplementedError(f"{name} has layout {input.layout}, expected a dense tensor")


def as_float(value: float, name: str) -> float:
    if type(value) is float or isinstance(value, torch.SymFloat):
        return value
    if isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.dim() == 0):
        return float(value)
    raise TypeError(f"{name} must be a float, got {type(value).__name__}")


def as_groups(num_groups: int, channels: int) -> int:
    if type(num_groups) is not int and not isinstance(num_groups, torch.SymInt):
        if isinstance(num_groups, bool) or not hasattr(num_groups, "__index__"):
            raise TypeError(f"num_groups must be an int, got {type(num_groups).__name__}")
        num_groups = int(num_groups)
    if num_groups <= 0:
        error = ZeroDivisionError if num_groups == 0 else RuntimeError
        raise error(f"num_groups is {num_groups}, expected at least 1")
    if channels % num_groups != 0:
        raise RuntimeError(
            f"input has {channels} channels, expected a number divisible by num_groups={num_groups}"
        )
    return num_groups


def autocasts_to_float32(input: Tensor) -> bool:
    """Whether autocast would run stock's group and layer norm in float32."""
    return input.is_cuda and torch.is_autocast_enabled("cuda") and input.dtype is not torch.float64


def check_parameter(parameter: Tensor, name: str, input: Tensor, shape: tuple[int, ...]) -> None:
    if not isinstance(parameter, Tensor):
        raise TypeError(f"{name} must be a Tensor or None, got {type(parameter).__name__}")
    if parameter.shape != shape:
        raise RuntimeError(
            f"{name} has shape {list(parameter.shape)}, expected {list(shape)} for an input of "
            f"shape {list(input.shape)}"
        )
    check_device(parameter, name, input)


def check_device(tensor: Tensor, name: str, input: Tensor) -> None:
    if not (tensor.is_cpu and input.is_cpu) and tensor.device != input.device:
        raise RuntimeError(
            f"{name} is on device {tensor.device}, expected the input's, {input.device}"
        )


def _check_dtype(dtype: torch.dtype, name: str, input: Tensor, lenient: bool) -> None:
    if dtype is torch.float32 and input.dtype in _HALVES:
        return
    if not (lenient and (dtype is torch.float32 or dtype in _HALVES)):
        also = " or torch.float32" if input.dtype in _HALVES else ""
        raise RuntimeError(f"{name} has dtype {dtype}, expected the input's {input.dtype}{also}")


def check_pair(
    input: Tensor,
    shape: tuple[int, ...],
    lenient: bool,
    first_name: str,
    first: Tensor | None,
    second_name: str,
    second: Tensor | None,
) -> None:
    """Such as weight and bias. They share a dtype, the input's or float32, unless `lenient`,
    as under an autocast that would have cast them."""
    for name, parameter in ((first_name, first), (second_name, second)):
        if parameter is not None:
            check_parameter(parameter, name, input, shape)
            if parameter.dtype is not input.dtype:
                _check_dtype(parameter.dtype, name, input, lenient)
    if first is not None and second is not None and first.dtype != second.dtype and not lenient:
        raise RuntimeError(
            f"{second_name} has dtype {second.dtype}, expected {first.dtype} like {first_name}"
        )


def output_dtype(out_dtype: OutDtype, input: Tensor, default: torch.dtype) -> torch.dtype:
    if out_dtype is None:
        return default
    check_out_dtype(out_dtype)
    return input.dtype if isinstance(out_dtype, str) else out_dtype


def check_out_dtype(out_dtype: object) -> None:
    if out_dtype is None or (isinstance(out_dtype, torch.dtype) and out_dtype in _FLOATS):
        return
    if isinstance(out_dtype, str) and out_dtype == "input":
        return
    error = ValueError if isinstance(out_dtype, str | torch.dtype) else TypeError
    raise error(
        f"out_dtype is {out_dtype!r}, expected float32, float16, bfloat16, float64, 'input' or None"
    )
