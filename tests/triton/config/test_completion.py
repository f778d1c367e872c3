import pytest

from workbench._triton.config import (
    ConfigError,
    complete,
    config_for,
    parse,
    schema,
    signature_of,
    validate,
    with_defaults,
    without_effect,
)
from workbench._triton.tensors import Signature, TensorSpec


def model(x=(-1, 3), y=(-1, 2), inputs=(), outputs=()):
    return Signature((TensorSpec("x", "FP32", x), *inputs), (TensorSpec("y", "BYTES", y), *outputs))


def x(fields):
    return f'input {{ name: "x" {fields} }} '


def test_an_empty_config_takes_everything_from_the_model():
    written = parse("")
    config = complete(written, model())
    assert config == parse(
        x("data_type: TYPE_FP32 dims: 3")
        + 'output { name: "y" data_type: TYPE_STRING dims: 2 }'
        + "max_batch_size: 4 dynamic_batching { }"
    )
    assert signature_of(config) == model()
    assert written == parse("")


@pytest.mark.parametrize(
    ("text", "signature", "options", "size", "has_batcher", "dims"),
    [
        (x("dims: 3"), model(), {}, 4, True, [3]),
        (x("dims: [-1, 3]"), model(), {}, 0, False, [-1, 3]),
        (x("dims: [5, 3]"), model(), {}, 0, False, [5, 3]),
        (x("dims: [1, 3] reshape { shape: 3 }"), model(), {}, 4, True, [1, 3]),
        (x("dims: 7"), model(x=(-1, -1)), {}, 4, True, [7]),
        (x("dims: [9, 9]") + "max_batch_size: 2", model(x=None), {}, 2, True, [9, 9]),
        (x("dims: -1 allow_ragged_batch: true"), model(x=(-1,)), {}, 4, True, [-1]),
        ("", model(x=(1, 3)), {}, 0, False, [1, 3]),
        ("", model(x=(-1,)), {}, 4, True, [1]),
        ("", model(x=()), {}, 0, False, [1]),
        ("max_batch_size: 1", model(), {}, 1, False, [3]),
        ("max_batch_size: 8", model(), {}, 8, True, [3]),
        ("sequence_batching { }", model(), {}, 4, False, [3]),
        ("", model(), {"default_max_batch_size": 0}, 0, False, [-1, 3]),
        ("", model(), {"adds_batching": False}, 0, False, [-1, 3]),
        ("max_batch_size: 8", model(), {"adds_batching": False}, 8, False, [3]),
    ],
)
def test_batching_is_decided_as_triton_does(text, signature, options, size, has_batcher, dims):
    config = with_defaults(complete(parse(text), signature, **options))
    assert config.max_batch_size == size
    assert config.HasField("dynamic_batching") == has_batcher
    assert list(config.input[0].dims) == dims


def test_a_subset_of_the_outputs_is_kept():
    signature = model(outputs=[TensorSpec("z", "INT8", (-1, 1))])
    config = complete(parse('output { name: "z" }'), signature)
    assert signature_of(config).outputs == signature.outputs[1:]


def test_tensors_that_the_server_feeds_count_as_listed():
    text = """
        batch_input { target_name: "count" data_type: TYPE_INT32 source_input: "x" }
        sequence_batching {
          control_input { name: "start" control { bool_false_true: [false, true] } }
          state { input_name: "old" output_name: "new" data_type: TYPE_FP32 dims: 1 }
        }"""
    fed = {"count": "INT32", "start": "BOOL", "old": "FP32"}
    signature = model(
        inputs=[TensorSpec(name, datatype, (-1, 1)) for name, datatype in fed.items()],
        outputs=[TensorSpec("new", "FP32", (-1, 1))],
    )
    for listed in ("", x("dims: 3")):
        assert signature_of(complete(parse(listed + text), signature)) == model()
    with pytest.raises(ConfigError, match="the model has no input 'start'"):
        complete(parse(text), model())


BATCH = "max_batch_size: 8 "


@pytest.mark.parametrize(
    ("text", "signature", "path", "words"),
    [
        ('input { name: "in" }', model(), "input[0].name", "'x' (TYPE_FP32 [-1,3]); did you mean"),
        ('output { name: "out" }', model(), "output[0].name", "did you mean 'y'?"),
        (x(""), model(inputs=[TensorSpec("m", "BOOL", (-1,))]), "input", "needs the input 'm'"),
        (x("data_type: TYPE_FP64"), model(), "input[0].data_type", "write data_type: TYPE_FP32"),
        (BATCH + x("dims: [-1, 3]"), model(), "input[0].dims", "drop the leading -1"),
        (BATCH + x("dims: [1, 3]"), model(), "input[0].dims", "drop the leading 1"),
        (BATCH + x("dims: 4"), model(), "input[0].dims", "write dims: [ 3 ]"),
        (BATCH + x("dims: -1"), model(), "input[0].dims", "write dims: [ 3 ]"),
        (BATCH + x("dims: 1"), model(x=(-1,)), "input[0].dims", "reshape { shape: [ ] }"),
        (BATCH + x("dims: 4 reshape { shape: 4 }"), model(), "input[0].reshape", "shape: [ 3 ]"),
        (BATCH + x("dims: 3 allow_ragged_batch: true"), model(), "input[0].dims", "flat tensor"),
        (BATCH, model(x=(1, 3)), "max_batch_size", "fixed first axis"),
        (BATCH, model(x=(1, 3), y=(1, 2)), "max_batch_size", "fixed first axis"),
        (x("dims: 3"), model(y=(1, 2)), "input[0].dims", "dims: [ -1, 3 ]"),
        ("", model(x=None), "input[0]", "give its dims"),
        ("", model(outputs=[TensorSpec("z", "complex64", (-1,))]), "output[1]", "complex64"),
    ],
)
def test_a_mismatch_names_the_fix(text, signature, path, words):
    with pytest.raises(ConfigError) as caught:
        complete(parse(text), signature)
    [finding] = caught.value.findings
    assert finding.field == path
    assert words in finding.message


@pytest.mark.parametrize(
    ("text", "gpus", "groups"),
    [
        ("", (), [("m", "KIND_CPU", 2, [])]),
        ("", (0, 1), [("m", "KIND_GPU", 1, [0, 1])]),
        ("instance_group { kind: KIND_GPU }", (), [("m_0", "KIND_GPU", 1, [])]),
        (
            'instance_group [{ name: "a" count: 3 }, { kind: KIND_CPU }]',
            (0,),
            [("a", "KIND_GPU", 3, [0]), ("m_1", "KIND_CPU", 2, [])],
        ),
    ],
)
def test_instance_defaults(text, gpus, groups):
    config = with_defaults(parse('name: "m" ' + text), cpu_instances=2, gpus=gpus)
    kind = schema.ModelInstanceGroup.Kind.Name
    assert [(g.name, kind(g.kind), g.count, g.gpus) for g in config.instance_group] == groups


def test_what_completion_did_not_supply_is_an_error():
    config = parse(x("dims: 1"))
    assert [finding.severity for finding in validate(config, "m")] == ["warning"]
    with pytest.raises(ConfigError, match="input 'x' must specify 'data_type'"):
        with_defaults(config)


@pytest.mark.parametrize(
    ("signature", "size"), [(model(), 32), (model(x=(-1, -1, 3)), 32), (model(x=(1, 3)), 0)]
)
def test_a_written_config_fits_its_model(signature, size):
    name = 'a "quoted" name'
    config = parse(config_for(name, signature, platform="onnxruntime_onnx"))
    assert validate(config, name) == without_effect(config, frozenset()) == []
    assert complete(config, signature) == config
    assert signature_of(config) == signature
    assert config.max_batch_size == size
