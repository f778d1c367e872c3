"""PyTorch and transformers models whose inputs vary in length."""

import numpy as np
import pytest

import workbench as wb

pytestmark = pytest.mark.extra("torch")
FORMATS = pytest.mark.parametrize("file_format", [None, "onnx"])
IDS = np.int64([[5, 6, 7, 8, 9, 10]])


@pytest.fixture(scope="module")
def torch():
    import torch

    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on models this small, threads only spin while they wait for a core
    yield torch
    torch.set_num_threads(threads)


def shapes(model, side):
    return {tensor["name"]: tensor["shape"] for tensor in model.metadata()[side]}


def tiny(kind, **settings):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 30}
    kind = getattr(transformers, kind)
    return kind(kind.config_class(**sizes, **settings))


@FORMATS
@pytest.mark.extra("huggingface", "transformers")
@pytest.mark.parametrize(
    ("kind", "settings", "outputs"),
    [
        (
            "BertModel",
            {"intermediate_size": 8},
            {"last_hidden_state": [-1, -1, 8], "pooler_output": [-1, 8]},
        ),
        ("DistilBertForSequenceClassification", {"hidden_dim": 8}, {"logits": [-1, 2]}),
        ("GPT2LMHeadModel", {"n_positions": 64}, {"logits": [-1, -1, 30]}),
    ],
)
def test_a_transformers_model_takes_any_batch_and_length(
    server, torch, file_format, kind, settings, outputs
):
    from transformers import BatchEncoding

    network = tiny(kind, **settings)
    one_text = {"input_ids": [2, 7, 3], "token_type_ids": [0, 0, 0], "attention_mask": [1, 1, 1]}
    name = f"{kind}-{file_format}"
    model = server.add(name, network, example=BatchEncoding(one_text), format=file_format)
    assert shapes(model, "inputs") == {name: [-1, -1] for name in one_text}
    assert shapes(model, "outputs") == outputs
    assert model.config["max_batch_size"] == 32
    assert network.training

    mask = np.int64(np.arange(11) < [[11], [4]])
    inputs = {"input_ids": np.arange(22).reshape(2, 11), "token_type_ids": 0 * mask}
    inputs["attention_mask"] = mask
    expected = network.eval()(**{name: torch.tensor(each) for name, each in inputs.items()})
    for name, answer in model.infer(inputs).items():
        np.testing.assert_allclose(answer, expected[name].detach().numpy(), atol=1e-4)


@FORMATS
@pytest.mark.extra("huggingface", "transformers")
def test_a_decoder_stays_causal_though_its_example_is_one_token(server, torch, file_format):
    network = tiny("T5ForConditionalGeneration", d_ff=8, num_decoder_layers=1).eval()
    example = {"input_ids": IDS, "decoder_input_ids": np.int64([[0]])}
    model = server.add(f"t5-{file_format}", network, example=example, format=file_format)
    for decoded in (IDS[:, :1], IDS[:, :4]):
        expected = network(torch.tensor(IDS), decoder_input_ids=torch.tensor(decoded)).logits
        answer = model.infer({"input_ids": IDS, "decoder_input_ids": decoded})["logits"]
        np.testing.assert_allclose(answer, expected.detach().numpy(), atol=1e-4)


@FORMATS
def test_an_example_of_zeros_does_not_hide_what_a_trace_kept(server, torch, file_format):
    baked = traced(torch, lambda ids: ids.sum(1) / int(ids.shape[1]))
    with pytest.raises(wb.WorkbenchError, match="disagrees with the live one"):
        server.add("zeros", baked, example=0 * IDS, format=file_format)


@pytest.mark.extra("huggingface", "transformers")
@pytest.mark.parametrize(
    ("example", "message"),
    [(None, "its tokenizer"), ({"input_ids": [[1, 2], [1]]}, "padding=True")],
)
def test_a_wrong_example_for_a_transformers_model_names_the_right_one(server, example, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        server.add("text", tiny("BertModel"), example=example)


def traced(torch, forward):
    """A module that does not compile to TorchScript."""

    class Module(torch.nn.Module):
        def forward(self, ids):
            return (lambda: forward(ids))()

    return Module()


@FORMATS
@pytest.mark.parametrize(
    "forward",
    [
        pytest.param(lambda ids: ids.sum(1) / int(ids.shape[1]), id="baked-in length"),
        pytest.param(lambda ids: ids[:, : len(ids[0])], id="baked-in slice"),
        pytest.param(lambda ids: ids + (1 if ids.shape[1] == 777 else 0), id="one length"),
        pytest.param(lambda ids: ids + (1 if int(ids.shape[1]) > 128 else 0), id="long texts"),
        pytest.param(lambda ids: ids + (1 if ids.shape[0] == 17 else 0), id="one batch size"),
        pytest.param(lambda ids: ids + (1 if len(ids) > 8 else 0), id="large batches"),
        pytest.param(lambda ids: ids + (len(ids[0]) > 512), id="len, past the tests"),
        pytest.param(lambda ids: ids + (len(ids) == 17), id="len of the batch"),
        pytest.param(lambda ids: ids + int(ids.shape[1] // 400), id="int of a quotient"),
        pytest.param(lambda ids: ids + (1 if ids.shape[1] > 5000 else 0), id="too long to try"),
        pytest.param(lambda ids: ids + (1 if ids.shape[1] > 999.5 else 0), id="a float"),
        pytest.param(lambda ids: ids + (0 if ids.shape[1] % 97 else 1), id="a multiple"),
        pytest.param(lambda ids: ids + (1 if ids.numel() > 9000 else 0), id="all the values"),
        pytest.param(
            lambda ids: ids + (1 if ids.new_ones(400).shape[0] < ids.shape[1] else 0), id="a table"
        ),
        pytest.param(lambda ids: ids + (1 if ids.max() > 1e6 else 0), id="values"),
    ],
)
def test_a_trace_that_kept_a_size_or_a_branch_is_refused(server, torch, file_format, forward):
    with pytest.raises(wb.WorkbenchError, match="disagrees with the live one"):
        server.add("baked", traced(torch, forward), example=IDS, format=file_format)
    assert "baked" not in server


# Each is true only at a length, a batch size or a value that no routine test has.
CHOICES = {
    "a key": lambda torch, ids, n: {777: 1}.get(n, 0),
    "in a set": lambda torch, ids, n: n + 1 in {777, 888},
    "a shape as a key": lambda torch, ids, n: ids.shape[1:] in {(777,)},
    "in a list": lambda torch, ids, n: n in [777, 888],
    "in a range": lambda torch, ids, n: n in range(777, 780),
    "an index": lambda torch, ids, n: [0, 1, 1][n // 700],
    "a format": lambda torch, ids, n: f"{n}" == "777",
    "a string": lambda torch, ids, n: "777" in str(ids.shape),
    "a loop": lambda torch, ids, n: sum(1 for _ in range(n // 700)),
    "numpy": lambda torch, ids, n: np.sqrt(n) > 30,
    "no comparison": lambda torch, ids, n: n // 700,
    "a quotient": lambda torch, ids, n: n // 700 != 0,
    "a difference": lambda torch, ids, n: n - 777 == 0,
    "a square": lambda torch, ids, n: n * n == 1600,
    "far away": lambda torch, ids, n: n == 123_456,
    "two sizes in turn": lambda torch, ids, n: n == 77 and ids.shape[0] == 17,
    "two sizes at once": lambda torch, ids, n: (n == 77) & (ids.shape[0] == 17),
    "pieces": lambda torch, ids, n: len(ids.split(700, dim=1)) > 1,
    "a stride": lambda torch, ids, n: ids.stride(0) == 777,
    "bytes": lambda torch, ids, n: ids.nbytes > 10**6,
    "a new tensor": lambda torch, ids, n: ids + (torch.tensor([n]) > 700),
    "equal sizes": lambda torch, ids, n: torch.equal(torch.as_tensor(n), torch.tensor(777)),
    "values in a branch": lambda torch, ids, n: n > 100 and ids.max() > 1e6,
    "in the values": lambda torch, ids, n: 777 in ids,
    "equal values": lambda torch, ids, n: not torch.equal(ids, ids.clamp(max=777)),
    "values as text": lambda torch, ids, n: f"{ids.max()}" == "777",
    "values as a list": lambda torch, ids, n: 777 in ids[0].tolist(),
    "values in numpy": lambda torch, ids, n: np.asarray(ids).max() > 777,
    "data": lambda torch, ids, n: ids + (ids.data.max() > 777),
    "a count": lambda torch, ids, n: len((ids > 777).nonzero()),
    "a selection": lambda torch, ids, n: (2 * ids[ids > 777]).numel() > 0,
    "a view": lambda torch, ids, n: (
        (kept := torch.zeros(1), kept[0].add_(ids.max())) and kept > 777
    ),
    "a script": lambda torch, ids, n: ids.max() > 777,
    "an inner length": lambda torch, ids, n: ids[:, ::64].shape[1] > 12,
    "the next inner length": lambda torch, ids, n: torch.cat([ids] * 2, 1)[:, 7:].shape[1] == 5 + 2,
    "a length outside the tracer": lambda torch, ids, n: not torch.jit.is_tracing() and n > 777,
    "values outside the tracer": lambda torch, ids, n: not torch.jit.is_tracing() and 777 in ids,
    "a size that is an int": lambda torch, ids, n: isinstance(n, int) and n > 777,
}


@FORMATS
@pytest.mark.parametrize("kind", CHOICES)
def test_no_way_of_choosing_in_python_gets_past(server, torch, file_format, kind):
    script = torch.jit.CompilationUnit("def twice(x):\n    return 2 * x\n").twice

    def forward(ids):
        choice = CHOICES[kind](torch, script(ids) if kind == "a script" else ids, ids.shape[1])
        if torch.is_tensor(choice) and choice.ndim == 2:
            return choice
        return ids + 1 if choice else ids + 0

    with pytest.raises(wb.WorkbenchError, match="disagrees with the live one"):
        name = f"{kind.replace(' ', '-')}-{file_format}"
        server.add(name, traced(torch, forward), example=IDS, format=file_format)


@FORMATS
def test_choices_that_a_trace_cannot_get_wrong_are_served(server, torch, file_format):
    def forward(ids):
        pairs = torch.stack([ids, ids], dim=2)
        scale = {2: 10}[int(pairs.shape[2])] if pairs.shape[1] - ids.shape[1] == 0 else 0
        first, second = pairs.split(1, dim=2)
        return scale * (first + second).flatten(1) if ids.shape[1] > 1 else 2 * scale * ids

    model = server.add(
        f"right-{file_format}", traced(torch, forward), example=IDS, format=file_format
    )
    assert model.infer([[1, 2]])["OUTPUT__0"].tolist() == [[20, 40]]


@FORMATS
def test_checks_that_only_raise_are_no_choices(server, torch, file_format):
    def forward(ids):
        assert len(ids) == len(ids + 1), "one row each"
        if ids[:, ::2].shape[1] > 4000:
            raise ValueError("too long")
        if not torch.jit.is_tracing():
            assert ids.min() >= 0
        return ids + 1

    model = server.add(
        f"checks-{file_format}", traced(torch, forward), example=IDS, format=file_format
    )
    assert model.infer([[1, 2]])["OUTPUT__0"].tolist() == [[2, 3]]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    ("kind", "file_format"),
    [(kind, each) for kind in ("padded", "window", "decoder") for each in (None, "onnx")]
    + [("packed", None)],
)
def test_the_layers_of_pytorch_take_any_length(server, torch, kind, file_format):
    nn = torch.nn

    def forward(ids):
        hidden, places = module.embed(ids), torch.arange(ids.shape[1])
        back = places[:, None] - places
        # At the example's length, this window is a causal mask.
        window = torch.where((back < 0) | (back > 9), -torch.inf, 0.0)
        if kind == "packed":
            lengths = (ids > 0).sum(1)
            packed = nn.utils.rnn.pack_padded_sequence(hidden, lengths, True, enforce_sorted=False)
            return module.lstm(packed)[1][0][-1]
        if kind == "decoder":
            return module.decode(hidden, hidden, window)
        if kind == "window":
            return module.encode(hidden, window)
        return module.encode(hidden, src_key_padding_mask=ids == 0)

    class Network(nn.Module):
        def forward(self, ids):
            nonlocal module
            module = self  # the workbench's copy, while that runs
            return forward(ids)

    network = module = Network()
    sizes = {"d_model": 4, "nhead": 2, "dim_feedforward": 4, "batch_first": True}
    network.embed, network.lstm = nn.Embedding(30, 4), nn.LSTM(4, 4, batch_first=True)
    network.encode = nn.TransformerEncoder(nn.TransformerEncoderLayer(**sizes), 1)
    network.decode = nn.TransformerDecoder(nn.TransformerDecoderLayer(**sizes), 1)
    model = server.add(f"{kind}-{file_format}", network.eval(), example=IDS, format=file_format)
    padded = np.arange(1, 24) * (np.arange(23) < [[4], [23], [9]])
    for ids in (padded, padded[:, ::-1].copy(), IDS[:, :1]):
        with torch.no_grad():
            expected = network(torch.tensor(ids))
        np.testing.assert_allclose(model.infer(ids)["OUTPUT__0"], expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["right", "len", "kernel", "branch"])
def test_a_trace_refuses_the_sizes_that_a_later_config_frees_wrongly(server, torch, kind):
    forward = {
        "right": lambda x: x.sum(1) / x.shape[1],
        "len": lambda x: x.sum(1) / len(x[0]),
        "kernel": lambda x: torch.avg_pool1d(x.transpose(1, 2), x.shape[1])[..., 0],
        "branch": lambda x: x.mean(1) if x.shape[1] < 777 else x[:, 0],
    }[kind]
    model = server.add(f"freed-{kind}", traced(torch, forward), example=torch.zeros(1, 5, 2))
    model.apply(model.config_text.replace("5, 2", "-1, 2"), force=True)
    rows = np.arange(20, dtype=np.float32).reshape(1, 10, 2)
    assert model.infer(rows[:, :5])["OUTPUT__0"].tolist() == [[4, 5]]
    if kind == "right":
        assert model.infer(rows)["OUTPUT__0"].tolist() == [[9, 10]]
    else:
        with pytest.raises(wb.WorkbenchError, match="axis 1 must have the size 5"):
            model.infer(rows)


@FORMATS
def test_only_a_length_that_the_module_lets_vary_is_free(server, torch, file_format):
    free = traced(torch, lambda ids: ids.sum(1, keepdim=True) / ids.shape[1])
    model = server.add(f"free-{file_format}", free, example=IDS, format=file_format)
    assert model.infer([[1, 2]])["OUTPUT__0"].tolist() == [[1.5]]
    fixed = traced(torch, lambda ids: ids * torch.arange(6))
    model = server.add(f"fixed-{file_format}", fixed, example=IDS, format=file_format)
    assert shapes(model, "inputs") == {"INPUT__0": [-1, 6]}


def test_a_check_of_a_fixed_size_does_not_make_the_test_batches_that_large(server, torch):
    rows = []

    def forward(pixels):
        assert pixels.shape[1] == len(pixels[0]) == int(pixels.shape[1]) == 224
        if not torch._C._get_tracing_state():
            rows.append(len(pixels))
        return pixels * 2

    server.add("picture", traced(torch, forward), example=torch.rand(1, 224))
    assert max(rows) == 32


def test_onnx_keeps_the_names_and_the_free_axes_of_an_existing_config(server, torch):
    network, pictures = torch.nn.Conv2d(1, 2, 3), np.ones((2, 1, 9, 7), np.float32)
    model = server.add("filter", network, example=torch.zeros(1, 1, 5, 5))
    text = model.config_text.replace("INPUT__0", "picture").replace("OUTPUT__0", "edges")
    model.apply(text.replace("5, 5", "-1, -1").replace("3, 3", "-1, -1"))
    server.add("filter", network, example=torch.zeros(1, 1, 5, 5), format="onnx")
    assert model.metadata()["platform"] == "onnxruntime_onnx"
    expected = network(torch.tensor(pictures)).detach().numpy()
    np.testing.assert_allclose(model.infer({"picture": pictures})["edges"], expected, atol=1e-5)
