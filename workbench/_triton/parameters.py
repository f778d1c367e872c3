"""The request parameters that the schedulers read."""

from workbench._base.errors import RequestError
from workbench._triton.messages import InferRequest


def read_scheduling_parameters(request: InferRequest) -> None:
    for name, value in request.parameters.items():
        match name:
            case "priority":
                request.priority = _whole_number(name, value)
            case "timeout":
                request.timeout_ns = _whole_number(name, value) * 1000
            case "sequence_id":
                is_text = isinstance(value, str)
                request.sequence_id = str(value) if is_text else _whole_number(name, value)
            case "sequence_start":
                request.sequence_start = _flag(name, value)
            case "sequence_end":
                request.sequence_end = _flag(name, value)
            case "triton_enable_empty_final_response":
                _flag(name, value)
            case _ if name.startswith("triton_"):
                raise RequestError(
                    "parameter keys starting with 'triton_' are reserved for Triton usage; "
                    f"rename '{name}'"
                )


def _whole_number(name: str, value: object) -> int:
    if type(value) is not int or not 0 <= value < 2**64:
        raise RequestError(f"parameter '{name}' must be a whole number from 0, got {value!r}")
    return value


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise RequestError(f"parameter '{name}' must be true or false, got {value!r}")
    return value
