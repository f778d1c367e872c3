"""Train, export and draw, as a person does it."""

import io

import pytest
from PIL import Image, ImageDraw
from playwright.sync_api import expect

from tests.notebook.browser.lab import SEVEN

ZERO = [[(0.5, 0.2), (0.33, 0.3), (0.3, 0.6), (0.42, 0.8), (0.62, 0.76), (0.7, 0.4), (0.5, 0.2)]]


def press(scope, name):
    scope.get_by_role("button", name=name).click()


def upload(panel, name, content):
    file = {"name": name, "mimeType": "image/png", "buffer": content}
    panel.locator("input[type=file]").set_input_files(file)


def pencil_seven():
    paper = Image.new("RGB", (500, 400), (205, 200, 190))
    ImageDraw.Draw(paper).line([(60, 60), (190, 60), (110, 250)], fill=(30, 30, 90), width=7)
    file = io.BytesIO()
    paper.save(file, "PNG")
    return file.getvalue()


def test_the_shipped_model_reads_digits_drawn_with_the_mouse(lab, open_tab, screenshot):
    draw = open_tab("Draw")
    for strokes, digit in [(ZERO, "0"), (SEVEN, "7")]:
        press(draw, "Clear")
        expect(draw.locator(".wb-digit")).to_have_text("?")
        lab.draw(draw.locator(".wb-pad"), strokes)
        expect(draw.locator(".wb-digit")).to_have_text(digit)
    screenshot("draw")

    draw.get_by_label("tritonclient").check()
    press(draw, "Copy")
    code = lab.page.evaluate("navigator.clipboard.readText()")
    scope = "scope = {'print': lambda name, scores: answers.append(int(scores.argmax()))}"
    assert lab.execute(f"answers = []; {scope}; exec({code!r}, scope)", "answers") == [7]


def test_uploads_are_read_or_refused_with_a_reason(lab, open_tab):
    draw = open_tab("Draw")
    digit, error = draw.locator(".wb-digit"), draw.locator(".wb-error")
    press(draw, "Clear")
    expect(digit).to_have_text("?")
    upload(draw, "seven.png", pencil_seven())
    expect(digit).to_have_text("7")
    upload(draw, "notes.png", b"not a picture")
    expect(error).to_contain_text("image")
    expect(digit).to_have_text("?")
    upload(draw, "<b>huge</b>.png", bytes(10_000_001))
    expect(error).to_contain_text("<b>huge</b>.png is over the limit of 10 MB")
    lab.draw(draw.locator(".wb-pad"), [[(0.5, 0.5)]])
    expect(draw.get_by_text("Keep drawing")).to_be_visible()
    expect(digit).to_have_text("?")


@pytest.mark.parametrize("gesture", ["drop", "paste"])
def test_an_image_can_be_dropped_or_pasted(open_tab, gesture):
    draw = open_tab("Draw")
    press(draw, "Clear")
    expect(draw.locator(".wb-digit")).to_have_text("?")
    script = """(pad, [gesture, bytes]) => {
      const data = new DataTransfer();
      data.items.add(new File([new Uint8Array(bytes)], "seven.png"));
      const [Kind, key] =
        gesture === "drop" ? [DragEvent, "dataTransfer"] : [ClipboardEvent, "clipboardData"];
      pad.dispatchEvent(new Kind(gesture, {bubbles: true, [key]: data}));
    }"""
    draw.locator(".wb-pad").evaluate(script, [gesture, list(pencil_seven())])
    expect(draw.locator(".wb-digit")).to_have_text("7")


def test_a_finger_draws_too(lab, open_tab):
    draw = open_tab("Draw")
    press(draw, "Clear")
    expect(draw.locator(".wb-digit")).to_have_text("?")
    box = draw.locator(".wb-pad").bounding_box()
    points = [[{"x": box["x"] + x * 260, "y": box["y"] + y * 260}] for x, y in SEVEN[0]]
    browser = lab.page.context.new_cdp_session(lab.page)
    for kind, touches in zip(["Start", "Move", "Move", "End"], [*points, []], strict=True):
        browser.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": touches})
    expect(draw.locator(".wb-digit")).to_have_text("7")


def test_the_keyboard_alone_reaches_a_prediction(lab, open_tab):
    draw = open_tab("Draw")
    press(draw, "Clear")
    expect(draw.locator(".wb-digit")).to_have_text("?")
    open_tab("Config")
    cells = lab.cell_count()
    # "b" and "x" would add and cut cells if they reached the notebook.
    for key in ["b", "x", "ArrowRight", "Tab", "Tab", "Tab", "Tab"]:
        lab.page.keyboard.press(key)
    if lab.page.get_by_text("Running on the CPU").count():  # its details are one more stop
        lab.page.keyboard.press("Tab")
    lab.page.keyboard.press("Enter")
    expect(draw.get_by_role("button", name="Sample digit")).to_be_focused()
    expect(draw.locator(".wb-digit")).not_to_have_text("?")
    assert lab.cell_count() == cells


def test_train_export_and_draw(lab, open_tab, screenshot):
    train = open_tab("Train")
    screenshot("train-empty")
    train.get_by_label("MNIST folder").fill("no such folder")
    press(train, "Start training")
    expect(train.locator(".wb-error")).to_contain_text("MNIST folder is")
    train.get_by_label("MNIST folder").fill("")
    press(train, "Start training")
    expect(train.get_by_role("table", name="Confusion matrix")).to_be_visible()
    expect(train.locator('[data-chart="Loss"] .js-line')).to_have_count(2)
    expect(train).to_contain_text("5,000")
    assert sum(map(int, train.locator("td.wb-right").all_inner_texts())) > 880
    screenshot("train")

    version = str(lab.value("server['mnist'].versions[-1]") + 1)
    press(train, "Export as SavedModel")
    press(train, "Draw a digit")
    draw = lab.page.get_by_role("tabpanel", name="Draw")
    press(draw, "Clear")
    lab.draw(draw.locator(".wb-pad"), SEVEN)
    expect(draw.locator(".wb-digit")).to_have_text("7")
    expect(draw.locator('[data-stat="Version"] .wb-stat-value')).to_have_text(version)


def test_a_keras_model_in_a_variable_is_exported_unloaded_and_loaded(lab, open_tab, screenshot):
    lab.execute(
        "server.load('mnist'); import keras\n"
        "tiny = keras.Sequential([keras.Input((3,), name='x'), keras.layers.Dense(2, name='y')])"
    )
    repository = open_tab("Repository")
    repository.get_by_label("Keras model").select_option("tiny")
    repository.get_by_label("Serve it as").fill("tiny")
    repository.get_by_label("ONNX").check()
    assert repository.locator(".wb-side").evaluate("side => side.scrollWidth <= side.clientWidth")
    press(repository, "Export and serve")
    card = repository.get_by_role("region", name="tiny")
    expect(card).to_contain_text("Ready")
    card.locator("summary").click()
    expect(card.get_by_text("model.onnx")).to_be_visible()
    screenshot("repository")
    press(card, "Unload tiny")
    expect(card).to_contain_text("Unavailable")

    draw = open_tab("Request", "tiny")
    expect(draw).to_contain_text("tiny is not being served")
    press(draw, "Load it")
    expect(draw).to_contain_text("x FP32 [-1,3]")
    screenshot("draw-other-model")


def test_a_training_shown_in_a_cell_is_live_while_the_cell_runs(lab):
    output = lab.start("run = wb.mnist.train(epochs=1000); display(run); run.result();")
    output.locator(".wb-train").scroll_into_view_if_needed()
    expect(output.locator('[data-chart="Accuracy"] .js-line').first).to_be_attached()
    lab.command("kernelmenu:interrupt")
    expect(output.get_by_role("table", name="Confusion matrix")).to_be_visible()
    lab.wait_for_cell()
    (interrupt,) = lab.take_noise()
    assert "KeyboardInterrupt" in interrupt

    press(output, "Train again")
    expect(output).to_contain_text("Epoch")
    press(output, "Stop")
    expect(output).to_contain_text("Stopped after")


def test_an_empty_repository_a_broken_model_and_a_stopped_server_explain_themselves(lab):
    name = "<img src=x>"
    (lab.folder / "other").mkdir()
    lab.execute("other = wb.serve('other', http_port=0, grpc_port=0, metrics_port=0)")
    app = lab.run("%workbench other")
    app.get_by_role("tab", name="Draw").click()
    expect(app).to_contain_text("No model yet")
    (lab.folder / "other" / name / "1").mkdir(parents=True)
    expect(app).to_contain_text(f"{name} is not being served")
    app.get_by_role("tab", name="Repository").click()
    press(app, f"Load {name}")
    expect(app.get_by_role("region", name=name)).to_contain_text("model.onnx")
    expect(app.locator("img")).to_have_count(0)
    lab.execute("other.stop()")
    expect(app.get_by_text("The server has stopped")).to_be_visible()
