import io
import json

import pytest
from PIL import Image, ImageDraw
from playwright.sync_api import expect


def upload(panel, name, content):
    file = {"name": name, "mimeType": "application/octet-stream", "buffer": content}
    panel.locator("input[type=file]").first.set_input_files(file)


def seven():
    paper, file = Image.new("RGB", (240, 300), "white"), io.BytesIO()
    ImageDraw.Draw(paper).line([(60, 60), (190, 60), (110, 250)], fill=(30, 30, 90), width=14)
    paper.save(file, "PNG")
    return file.getvalue()


@pytest.fixture
def ready(lab):
    lab.execute("server._wait_until_started()")


def test_the_app_follows_a_request_through_an_ensemble(lab, ready, open_tab, screenshot):
    panel = open_tab("Request", "digit_pipeline")
    expect(panel.locator(".wbr-step")).to_have_count(3)
    screenshot("request-graph")
    upload(panel, "seven.png", seven())
    expect(panel.locator('[data-tensor="DIGIT"] .wbr-values')).to_have_text("7")
    expect(panel.locator(".wbr-step.wbr-done")).to_have_count(3)
    expect(panel.get_by_label("The request as code")).to_contain_text("digit_pipeline/versions/1")
    screenshot("request-ensemble")

    upload(panel, "notes.txt", b"<img src=x onerror=alert(1)>")
    expect(panel.locator(".wbr-step.wbr-failed .wbr-name")).to_have_text("digit_preprocess v1")
    expect(panel.locator(".wbr-note")).to_contain_text("This file is not an image")
    expect(panel.locator('img[src="x"]')).to_have_count(0)
    screenshot("request-failed")
    upload(panel, "huge.png", bytes(10_000_001))
    expect(panel).to_contain_text("huge.png is over the limit of 10 MB")
    expect(open_tab("Draw").get_by_role("button", name="Sample digit")).to_be_visible()


def test_a_panel_sends_an_image_in_the_chosen_range(lab, ready, screenshot):
    panel = lab.run("panel = server['mnist'].request_panel(); panel")
    panel.get_by_role("button", name="Send", exact=True).click()
    expect(panel).to_contain_text("Choose a file for input 'flatten_input'")
    upload(panel, "seven.png", seven())
    expect(panel).to_contain_text("240x300 resized to 28x28, laid out as NHWC in the range 0..1")
    expect(panel.locator(".wbr-bar")).to_have_count(5)
    screenshot("request-image", panel)
    panel.get_by_label("0..255").check()
    expect(panel).to_contain_text("in the range 0..255")
    assert lab.value("float(panel.probe.inputs['flatten_input'].max())") == 255


def test_typed_values_and_the_servers_errors(lab, ready, open_tab, screenshot):
    panel = open_tab("Request", "add_sub")
    for name, text in (("INPUT0", "1, 2, 3, 4, " * 4), ("INPUT1", "10 20 30 40 " * 4)):
        panel.get_by_role("group", name=name).get_by_role("radio", name="Values").check()
        panel.get_by_label(f"Values for {name}").fill(text)
    panel.get_by_label("Values for INPUT1").press("Shift+Enter")
    expect(panel.locator('[data-tensor="OUTPUT0"]')).to_contain_text("11, 22, 33, 44")
    screenshot("request-values")
    panel.get_by_label("Values for INPUT1").fill("[[1, 2], [3, 4]]")
    panel.get_by_role("button", name="Send", exact=True).click()
    expect(panel.locator(".wbr-note")).to_contain_text("unexpected shape for input 'INPUT1'")


def test_reports_show_their_pictures(lab, ready, screenshot):
    output = lab.run(
        "digits, served = wb.mnist.sample(200), server['mnist']\n"
        "def coarse(x): return dict(served.infer(x.round().astype('f')[:32]))\n"
        "wb.compare_answers(served, coarse, digits[:32], [n % 10 for n in range(32)])"
    )
    expect(output.get_by_role("img")).to_have_count(8)
    assert output.get_by_role("img").first.evaluate("image => image.naturalWidth") == 28
    screenshot("compare", output)
    output = lab.run("wb.check_inputs(255 * (1 - digits[:8]), digits[8:])")
    expect(output.locator("pre")).to_have_text(["x = x / 255", "x = 1 - x"])
    screenshot("check-inputs", output)


def test_several_strings_and_an_answer_read_whole(lab, screenshot):
    panel = lab.run(
        "import numpy as np, tempfile\n"
        "other = wb.serve(tempfile.mkdtemp(), http_port=0, grpc_port=0, metrics_port=0)\n"
        "def count(words):\n"
        "    return np.float32([12345 * len(word) + np.arange(40) / 4 for word in words.flat])\n"
        "other.add('count', count, example=np.array([[b'a']], object)).request_panel()"
    )
    panel.get_by_role("radio", name="Lines").check()
    panel.get_by_label("Lines for words").fill("a\nb, c\n")
    panel.get_by_role("button", name="Send", exact=True).click()
    expect(panel.get_by_label("The answer")).to_contain_text("12345 to 49390")
    panel.get_by_text("The whole answer").click()
    expect(panel.get_by_label("Every value")).to_contain_text("49389.75]]")
    panel.locator(".wb-output").get_by_role("button", name="Copy").click()
    copied = json.loads(lab.page.evaluate("navigator.clipboard.readText()"))
    assert copied == [[12345 * size + step / 4 for step in range(40)] for size in (1, 4)]
    panel.locator(".wb-output").get_by_role("button", name="Save").click()
    expect(panel).to_contain_text("Saved count-output-")
    [saved] = lab.folder.glob("count-output-*.txt")
    assert json.loads(saved.read_text()) == copied
    panel.get_by_role("radio", name="Plot").check()
    expect(panel.locator(".scatterlayer .trace")).to_have_count(2)
    screenshot("request-whole", panel)
    lab.execute("other.stop()")


@pytest.mark.slow
def test_load_and_measure_work_on_the_picture_pipeline(lab, ready, open_tab):
    panel = open_tab("Batching", "digit_pipeline")
    panel.get_by_role("button", name="Start load").click()
    expect(panel.locator('[data-chart="Throughput"] .js-plotly-plot')).to_be_visible()
    panel.get_by_role("button", name="Stop load").click()
    panel = open_tab("Runs", "digit_pipeline")
    panel.get_by_role("button", name="Measure").click()
    expect(panel.locator(".js-plotly-plot").first).to_be_visible()
    lab.execute("for job in list(server._jobs): job.stop()")
    assert lab.value("server['digit_pipeline'].runs[0].errors") == 0


STORY = """
import itertools, time, numpy as np
def story(prompt):
    for number in itertools.count():
        yield {"text": f"<b>word{number}</b> ", "token": number}
        if prompt[0] == b"short" and number == 2:
            return
        time.sleep(0.03)
story_model = server.add("story", story, example=np.array(["short"]))
story_model.request_panel()
"""


def test_a_stream_shows_as_it_arrives_and_stop_cancels_it(lab, ready, screenshot):
    panel = lab.run(STORY)
    send, stop = (panel.get_by_role("button", name=name, exact=True) for name in ("Send", "Stop"))
    expect(stop).to_be_hidden()
    panel.get_by_label("Text for prompt").fill("without end")
    send.click()
    expect(panel.locator(".wbr-streamed")).to_contain_text("<b>word0</b> <b>word1</b>")
    expect(panel.locator(".wbr-streamed")).to_contain_text("word20")
    screenshot("request-stream", panel)
    stop.click()
    expect(stop).to_be_hidden()
    expect(panel).to_contain_text("You stopped the stream")

    panel.get_by_label("Text for prompt").fill("short")
    send.click()  # the only instance is free again
    expect(panel.locator(".wbr-streamed")).to_have_text("<b>word0</b> <b>word1</b> <b>word2</b>")
    expect(stop).to_be_hidden()
    expect(panel.get_by_label("The request as code")).to_contain_text("generate_stream")
    screenshot("request-stream-ended", panel)
    lab.execute("server.unload('story')")
