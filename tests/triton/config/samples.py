"""Configs that several test files share."""

from workbench._triton.config import read_text

DIGITS = """\
name: "digits"  # as the folder
platform: "tensorflow_savedmodel"
max_batch_size: 32
# 輸入，вход, είσοδος
input [
  {
    name: "image"
    data_type: TYPE_FP32
    format: FORMAT_NHWC
    dims: [ 28, 28, 1 ]
  }
]
output [
  {
    name: "scores"
    data_type: TYPE_FP32
    dims: [ 10 ]
  }
]
instance_group [
  {
    kind: KIND_CPU
    count: 2
  }
]
dynamic_batching {
  preferred_batch_size: [ 4, 8 ]
  max_queue_delay_microseconds: 100  # a tenth of a millisecond
}
"""  # noqa: RUF001

SAVED_AS = {
    "clean": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "tabs": lambda text: text.replace("  ", "\t"),
    "no-break spaces": lambda text: text.replace("  ", "\xa0 "),
    "blank lines": lambda text: text.replace("\n", "\n\n"),
    "no final newline": lambda text: text.rstrip(),
}


def public_configs(shared):
    folder = shared / "configs"
    return {
        path.relative_to(folder).as_posix(): read_text(path)
        for path in sorted(folder.rglob("*.pbtxt"))
    }
