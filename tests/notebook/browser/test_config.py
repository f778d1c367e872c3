import contextlib
import re

import pytest
from playwright.sync_api import expect

DELAY = "int(mnist.config['dynamic_batching']['max_queue_delay_microseconds'])"


@pytest.fixture
def panel(open_tab, mnist):
    panel = open_tab("Config")
    panel.get_by_role("button", name="Revert").click(force=True)
    expect(panel.get_by_role("textbox")).to_have_value(mnist.read_text())
    return panel


def with_delay(text, microseconds):
    return re.sub(r"(max_queue_delay_microseconds: )\d+", rf"\g<1>{microseconds}", text)


def test_a_slider_edits_the_text_which_can_be_undone_and_applied(lab, panel, mnist, screenshot):
    editor, before = panel.get_by_role("textbox"), mnist.read_text()
    expect(panel.get_by_label("Queue delay")).to_have_attribute("aria-valuetext", "100 µs")
    panel.get_by_label("Queue delay").press("ArrowRight")
    expect(editor).to_have_value(with_delay(before, 200))
    editor.press("Control+z")
    expect(editor).to_have_value(before)
    editor.press("Control+Shift+z")
    screenshot("config")
    panel.get_by_label("Diff").check()
    expect(panel.locator(".wb-diff .wb-good")).to_contain_text("microseconds: 200")
    screenshot("config-diff")
    panel.get_by_label("Edit", exact=True).check()
    assert mnist.read_text() == before

    editor.press("Control+Enter")
    expect(panel).to_contain_text("Live in")
    assert lab.value(DELAY) == 200
    assert mnist.read_text() == with_delay(before, 200)


def test_a_mistake_is_marked_on_its_line_and_changes_nothing(lab, panel, mnist, screenshot):
    editor, before = panel.get_by_role("textbox"), mnist.read_text()
    editor.press("Control+End")
    editor.press_sequentially("max_bach_size: 4")
    marked = panel.locator(".wb-line.wb-error")
    expect(marked).to_have_text("max_bach_size: 4")
    expect(marked).to_have_attribute("data-line", str(before.count("\n") + 1))
    editor.press("Control+s")
    expect(panel).to_contain_text("the file and the model are as they were")
    screenshot("config-error")
    assert mnist.read_text() == before
    assert lab.value("mnist.state") == "READY"

    editor.press("Tab")
    expect(editor).to_be_focused()
    editor.press("Escape")
    editor.press("Tab")
    expect(editor).not_to_be_focused()


def test_the_editor_follows_the_disk_and_keeps_the_files_form(lab, panel, mnist):
    editor, before = panel.get_by_role("textbox"), mnist.read_text()

    def windows(text):
        return text.replace("\n", "\r\n").encode("utf-16")

    mnist.write_bytes(windows("# <b>é</b>\n" + before))
    expect(editor).to_have_value("# <b>é</b>\n" + before)
    expect(panel.locator(".wb-line").first).to_have_text("# <b>é</b>")

    mine = with_delay(before, 777)
    editor.fill(mine)
    mnist.write_bytes(windows("# theirs\n" + before))
    expect(panel.get_by_role("alert")).to_contain_text("changed on disk")
    panel.get_by_role("button", name="Apply").click()
    expect(panel.get_by_role("button", name="Apply")).not_to_have_attribute("aria-busy", "true")
    assert mnist.read_bytes() == windows("# theirs\n" + before)
    expect(editor).to_have_value(mine)

    panel.get_by_role("button", name="Overwrite").click()
    expect(panel).to_contain_text("Live in")
    assert mnist.read_bytes() == mine.replace("\n", "\r\n").encode()  # as Triton reads it
    assert lab.value(DELAY) == 777


def test_the_cell_magic_applies_a_config_or_names_the_line(lab, panel, mnist):
    text = with_delay(mnist.read_text(), 3000)
    expect(lab.run(f"%%pbtxt mnist\n{text}")).to_contain_text("microseconds: 3000")
    assert lab.value(DELAY) == 3000
    expect(panel.get_by_role("textbox")).to_have_value(text)

    lab.run("%%pbtxt mnist\nmax_batch_size: 8\nmax_bach_size: 4")
    (error,) = lab.take_noise()
    assert re.search(r"line 3: .*max_bach_size", error)
    assert "Traceback" not in error
    assert mnist.read_text() == text


def test_a_click_mends_a_mistake_and_the_result_is_served(lab, panel, mnist, screenshot):
    editor, before = panel.get_by_role("textbox"), mnist.read_text()
    dims = re.search(r"dims: \[ ", before)[0]
    broken = before.replace(dims, dims + "-1, ", 1).replace("TYPE_FP32", "TYPE_FP64", 1)
    editor.fill(with_delay(broken, 555))
    expect(panel).to_contain_text("drop the leading -1")
    screenshot("config-doctor")
    panel.get_by_role("button", name="Fix: write TYPE_FP32").click()
    expect(editor).not_to_have_value(re.compile("FP64"))
    editor.press("Control+z")
    expect(editor).to_have_value(re.compile("FP64"))
    panel.get_by_role("button", name="Fix all").press("Enter")
    expect(editor).to_have_value(with_delay(before, 555))
    assert mnist.read_text() == before

    expect(panel.get_by_role("button", name="Apply")).to_be_focused()
    lab.page.keyboard.press("Enter")
    expect(panel).to_contain_text("Live in")
    assert lab.value(DELAY) == 555


def test_a_click_renames_a_model_file(panel, mnist):
    [file] = max(mnist.parent.glob("[0-9]*"), key=lambda path: int(path.name)).glob("model.*")
    wrong = file.rename(file.with_stem("digits"))
    try:
        panel.get_by_role("textbox").fill(mnist.read_text() + "\n")
        panel.get_by_role("button", name="Fix: rename").click()
        expect(panel).to_contain_text("Done on disk")
        assert file.exists()
    finally:
        if wrong.exists():
            wrong.rename(file)


def test_words_are_completed_by_keyboard(lab, panel, screenshot):
    editor, options = panel.get_by_role("textbox"), panel.get_by_role("option")
    name = lab.value("mnist.metadata()['inputs'][0]['name']")
    editor.fill("")

    def listed():
        editor.press("Control+Space")
        expect(options.first).to_be_visible(timeout=300)

    for _ in range(30):  # the words come from the kernel once the editor has the focus
        with contextlib.suppress(AssertionError):
            listed()
            break
    editor.press_sequentially("inp")
    editor.press("Enter")
    editor.press_sequentially("na")
    editor.press("Tab")
    expect(options).to_have_text([name])
    editor.press("Enter")
    editor.press_sequentially(" data")
    editor.press("Enter")
    editor.press_sequentially("fp")
    expect(options).to_have_text(["TYPE_FP16", "TYPE_FP32", "TYPE_FP64"])
    editor.press("ArrowDown")
    screenshot("config-completion")
    editor.press("Enter")
    expect(editor).to_have_value(f'input [ {{ name: "{name}" data_type: TYPE_FP32 }} ]')

    panel.get_by_label("Completed", exact=True).check()
    inferred = panel.locator(".wb-inferred")
    expect(inferred.filter(has_text="dims: [ 28, 28, 1 ]")).to_contain_text("from the model")
    expect(inferred.filter(has_text=name)).to_have_count(0)
    screenshot("config-completed")
    panel.get_by_label("Edit", exact=True).check()

    editor.press("Control+End")
    editor.press_sequentially(" max")
    options.filter(has_text="max_batch_size").click()
    expect(editor).to_have_value(re.compile(r"\] max_batch_size: $"))
    editor.press_sequentially("1 # max")
    expect(options).to_have_count(0)
    editor.press_sequentially("\ndyn")
    expect(options).to_have_count(1)
    editor.press("Escape")
    editor.press("Tab")
    expect(editor).not_to_be_focused()
    expect(editor).to_have_value(re.compile("\ndyn$"))


@pytest.mark.slow
def test_a_breaking_change_is_stopped_forced_and_restored(lab, open_tab, screenshot):
    panel = open_tab("Config", "digit_label")
    editor, before = panel.get_by_role("textbox"), lab.value("server['digit_label'].config_text")
    expect(editor).to_have_value(before)
    editor.fill(before.replace("SCORES", "LOGITS"))
    panel.get_by_role("button", name="Apply", exact=True).click()
    expect(panel).to_contain_text("the ensemble 'digit_pipeline' would fail")
    expect(panel.locator(".wb-line.wb-error")).to_contain_text("LOGITS")
    expect(panel).not_to_contain_text("force=")
    screenshot("config-stopped")
    assert lab.value("server['digit_label'].config_text") == before

    panel.get_by_role("button", name="Apply anyway").click()
    expect(panel).to_contain_text("clients must change: input 'SCORES' is now 'LOGITS'")
    assert lab.value("server['digit_pipeline'].state") == "UNAVAILABLE"
    panel.get_by_label("History").check()
    expect(panel.locator(".wb-history .wb-lines-changed .wb-good").first).to_contain_text("LOGITS")
    screenshot("config-history")
    panel.get_by_role("button", name="Restore 1").click()
    expect(panel).to_contain_text("input 'LOGITS' is now 'SCORES'")
    panel.get_by_label("Edit", exact=True).check()
    expect(editor).to_have_value(before)
    assert lab.value("server['digit_pipeline'].state") == "READY"


@pytest.mark.slow
def test_an_outside_edit_is_marked_and_shown_beside_ones_own(lab, panel, mnist, screenshot):
    editor, before = panel.get_by_role("textbox"), mnist.read_text()
    mnist.write_text(with_delay(before, 4321))
    expect(panel.locator(".wb-badge")).to_have_text("Not served")
    expect(panel.locator(".wb-diff .wb-good")).to_contain_text("4321")
    screenshot("config-outside")
    editor.fill("# mine\n" + mnist.read_text())
    mnist.write_text(with_delay(before, 1234))
    panel.get_by_label("Diff").check()
    expect(panel.locator(".wb-diff .wb-good")).to_contain_text(["1234", "# mine"])
    screenshot("config-conflict")
    panel.get_by_label("Edit", exact=True).check()
    panel.get_by_role("button", name="Reload from disk").click()
    panel.get_by_role("button", name="Serve this text").click()
    expect(panel.locator(".wb-badge")).to_have_count(0)
    assert lab.value(DELAY) == 1234
    panel.get_by_role("button", name="Undo").click()
    expect(editor).to_have_value(before)
    expect(panel).to_contain_text("delay 100 µs")


@pytest.mark.slow
def test_sliders_show_what_is_served_and_go_back_to_it(lab, panel, open_tab, mnist):
    text = "max_batch_size: 24\ndynamic_batching { preferred_batch_size: [ 4, 20 ] }\n"
    lab.execute(f"mnist.apply({text!r})")
    expect(panel.get_by_role("textbox")).to_have_value(text)
    count = lab.value("mnist.config['instance_group'][0]['count']")
    expect(panel.get_by_label("Instances")).to_have_attribute("aria-valuetext", str(count))
    panel.get_by_label("Maximum batch").press("ArrowLeft")
    expect(panel.get_by_role("textbox")).to_have_value(re.compile(r"\[ 4 \]"))
    panel.get_by_label("Maximum batch").press("ArrowRight")
    expect(panel.get_by_role("textbox")).to_have_value(text)

    panel = open_tab("Batching")
    lit = panel.locator('.wb-chip[aria-pressed="true"]')
    expect(lit).to_have_text(["4", "20"])
    panel.get_by_label("Maximum batch").press("ArrowLeft")
    expect(lit).to_have_text(["4"])
    panel.get_by_label("Maximum batch").press("ArrowRight")
    expect(lit).to_have_text(["4", "20"])
    assert mnist.read_text() == text
    lab.execute("mnist.configure(preferred_batch_size=[])")
    expect(lit).to_have_count(0)


@pytest.mark.slow
def test_a_new_editor_opens_with_the_draft(lab, panel):
    panel.get_by_role("textbox").fill("# half done")
    expect(panel.locator(".wb-diff")).to_contain_text("+# half done")
    again = lab.run("mnist.editor()")
    expect(again.get_by_role("textbox")).to_have_value("# half done")
    expect(again).to_contain_text("Not applied")
    again.get_by_role("button", name="Revert").click()
    expect(again.locator(".wb-diff")).to_contain_text("the same as the file")
    assert lab.value("mnist.config_draft") is None


@pytest.mark.slow
def test_sliders_show_the_served_values_while_a_cell_runs(lab, mnist, tmp_path):
    wait = f"while not os.path.exists({str(tmp_path / 'go')!r}): time.sleep(0.05)"
    panel = lab.start(f"import os, time\ndisplay(mnist.editor())\n{wait}")
    try:
        expect(panel.get_by_label("Queue delay")).to_have_attribute("aria-valuetext", "100 µs")
    finally:
        (tmp_path / "go").touch()
        lab.wait_for_cell()
