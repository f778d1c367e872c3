"""Seeing and choosing versions in Repository, Draw and Train."""

import pytest
from playwright.sync_api import expect

from tests.notebook.browser.test_journey import press

COPY = """
import shutil
folder = server.repository / 'twice'
for version in '12':
    shutil.copytree(server.repository / 'mnist/1', folder / version)
(folder / 'config.pbtxt').write_text('platform: "tensorflow_savedmodel" max_batch_size: 8')
twice = server.load('twice')
"""
PINNING = """
pinning = server.repository / 'pinning'
(pinning / '1').mkdir(parents=True)
(pinning / 'config.pbtxt').write_text('''platform: "ensemble" max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 dims: [28, 28, 1] }
output { name: "y" data_type: TYPE_FP32 dims: [10] }
ensemble_scheduling { step { model_name: "twice" model_version: 2
  input_map { key: "flatten_input" value: "x" } output_map { key: "dense_1" value: "y" } } }''')
server.load('pinning')
"""


@pytest.fixture
def twice(lab):
    """The shipped model as versions 1 and 2 of `twice`."""
    lab.execute(COPY)
    yield
    lab.execute("server.unload('twice'); shutil.rmtree(folder)")


def test_the_first_screen_says_calmly_where_the_model_runs(lab, open_tab, mnist, screenshot):
    if lab.value("mnist.config['instance_group'][0]['kind']") == "KIND_GPU":
        pytest.skip("this machine has a GPU")
    open_tab("Train")
    notices = lab.page.get_by_role("status", name="Notices")
    expect(notices.get_by_text("Running on the CPU")).to_be_visible()
    expect(notices.get_by_text("KIND_GPU was asked for")).to_be_hidden()
    expect(notices.get_by_text("tensorrt accelerator")).to_be_hidden()
    screenshot("first-screen")
    notices.get_by_text("Running on the CPU").click()
    expect(notices.get_by_text("KIND_GPU was asked for")).to_be_visible()
    notices.get_by_text("Running on the CPU").click()


def test_versions_are_chosen_in_repository_and_asked_in_draw(lab, open_tab, twice, screenshot):
    draw = open_tab("Draw", "twice")
    answered_by = draw.locator('[data-stat="Version"] .wb-stat-value')
    press(draw, "Sample digit")
    expect(answered_by).to_have_text(["2"])

    card = open_tab("Repository", "twice").get_by_role("region").first
    expect(card).to_have_accessible_name("twice")
    first = card.get_by_role("group", name="Version 1")
    for fact in ("SavedModel", "430 kB", "tutorial network, 98.6% right"):
        expect(first).to_contain_text(fact)
    screenshot("versions")
    first.get_by_role("button", name="Roll back").dblclick()
    expect(first).to_contain_text("Ready")
    open_tab("Draw", "twice")
    expect(answered_by).to_have_text(["1"])

    open_tab("Repository", "twice")
    press(card, "Serve too: version 2")
    expect(card.get_by_role("button", name="Retire")).to_have_count(2)
    open_tab("Draw", "twice")
    draw.get_by_label("Compare with").select_option("1")
    expect(answered_by).to_have_text(["2", "1"])
    expect(draw.locator(".wb-digit")).to_have_text(["7", "7"])
    screenshot("draw-two")
    draw.get_by_label("Ask", exact=True).select_option("1")
    expect(answered_by).to_have_text(["1"])
    expect(draw).to_contain_text("/versions/1/infer")
    lab.execute("twice.serve_versions(2)")
    expect(answered_by).to_have_text(["2"])
    expect(draw).to_contain_text("Version 1 is not served")


@pytest.mark.slow
def test_draw_chooses_the_version_of_a_remote_model(lab, twice):
    lab.execute("twice.serve_versions('all'); connection = wb.connect(server.http_url)")
    draw = lab.run("connection['twice'].draw()")
    answered_by = draw.locator('[data-stat="Version"] .wb-stat-value')
    press(draw, "Sample digit")
    draw.get_by_label("Compare with").select_option("1")
    expect(answered_by).to_have_text(["2", "1"])
    lab.execute("twice.serve_versions(1)")
    expect(answered_by).to_have_text(["1"])
    lab.execute("connection.close()")


def test_a_roll_back_that_would_break_an_ensemble_asks_first(lab, open_tab, twice):
    lab.execute(PINNING)
    try:
        repository = open_tab("Repository", "twice")
        press(repository.get_by_role("region").first, "Roll back")
        expect(repository.locator(".wb-error")).to_contain_text("pinning")
        expect(repository).not_to_contain_text("force=")
        assert lab.value("twice.versions") == [2]
        press(repository, "Go ahead anyway")
        expect(repository.get_by_role("group", name="Version 1").first).to_contain_text("Ready")
    finally:
        lab.execute("server.unload('pinning'); shutil.rmtree(pinning)")


def test_a_double_click_starts_a_load_and_leaves_it_running(lab, open_tab, mnist):
    panel = open_tab("Batching")
    panel.get_by_role("button", name="Start load").hover()
    mouse, stop = lab.page.mouse, panel.get_by_role("button", name="Stop load")
    for click_count in (1, 2):
        mouse.down(click_count=click_count)
        mouse.up(click_count=click_count)
        expect(stop).to_be_visible()
        expect(stop).not_to_have_attribute("aria-busy", "true")
    expect(panel.locator(".wb-headline")).to_contain_text("Live")
    assert lab.value("mnist.dashboard()._state['running']")
    stop.click()
    expect(panel.get_by_role("button", name="Start load")).to_be_visible()


@pytest.mark.slow
def test_train_exports_twice_tells_what_is_served_and_keeps_its_model(lab, twice, screenshot):
    train = lab.run("run = wb.mnist.train(epochs=1); first = run.result(); run")
    saved, onnx = (train.get_by_label(f"Name for the {f} export") for f in ("SavedModel", "ONNX"))
    expect(saved).to_have_value("mnist")
    expect(onnx).to_have_value("mnist_onnx")
    onnx.fill("twice")
    expect(train).to_contain_text("twice is stored as SavedModel")
    onnx.fill("twice_onnx")
    saved.fill("twice")
    lab.execute("twice.serve_versions(1)")
    press(train, "Export as SavedModel")
    expect(train).to_contain_text("Exported twice v3 as SavedModel, but twice serves v1.")
    press(train, "Export as ONNX")
    expect(train).to_contain_text("Serving twice_onnx v1.")
    screenshot("train-exported", train)
    press(train, "Serve v3")
    expect(train).to_contain_text("Serving twice v3.")
    assert "unserved" not in lab.value("str(twice.notices)")
    lab.execute("server.unload('twice')")
    expect(train).to_contain_text("twice is not being served")

    press(train, "Train again")
    expect(train.get_by_text("Serving twice_onnx")).to_be_hidden()
    assert lab.value("run.result() is not first")
    expect(train.get_by_role("button", name="Export as ONNX")).to_be_visible()
    accuracy = lab.value("run.accuracy")
    lab.execute("run.train_again(learning_rate=1e30)")
    expect(train.locator(".wb-error")).to_contain_text("Use a learning rate below")
    expect(train).to_contain_text("The model trained before is kept")
    screenshot("train-failed", train)
    press(train, "Export as SavedModel")
    expect(train).to_contain_text("Serving twice v4.")
    assert lab.value("twice.stored_versions[-1].accuracy") == accuracy
    lab.execute("server.unload('twice_onnx'); shutil.rmtree(server.repository / 'twice_onnx')")


@pytest.mark.slow
def test_training_goes_on_across_a_reload_of_the_page(lab):
    train = lab.run("run = wb.mnist.train(epochs=1000); run")
    expect(train.locator(".js-plotly-plot").first).to_be_visible()
    index = lab.cell_count() - 1
    lab.reload()
    lab.scroll_to(index)
    expect(train.locator(".js-plotly-plot").first).to_be_visible()
    expect(lab.page.get_by_text("model not found").locator("visible=true")).to_have_count(0)
    press(train, "Stop")
    expect(train.get_by_role("button", name="Train again")).to_be_visible()
