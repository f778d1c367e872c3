"""The model runtimes, one module or package for each.

To add one, subclass `base.Backend`, give it an instance class (usually an `arrays.ArrayInstance`),
and list it in `registry.Backends`. `openvino` is a short example. A framework that could crash the
server subclasses `out_of_process.OutOfProcessBackend` instead, as `dali` does.

Backends share `parameters` (reading a config), `bindings` (tensors known by position), `formats`
(explaining a file of the wrong kind) and `conversion` (to ONNX).

A Python model's process imports this package and must start quickly, so import nothing here.
"""
