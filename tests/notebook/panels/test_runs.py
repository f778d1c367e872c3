"""Opening saved files in the Runs panel."""

from dataclasses import replace

import workbench as wb
from tests.lab.test_files import a_run, rewritten


def test_open_lists_only_files_of_runs_and_adds_each_once(tmp_path, monkeypatch, call):
    monkeypatch.chdir(tmp_path)
    run = replace(a_run("saved"), seconds=9)
    run.save("good.wbrun")
    run.save("newer.wbrun")
    rewritten(tmp_path / "newer.wbrun", lambda files: files["workbench.json"].update(version=99))
    run.recording.save("recording.wbrun")
    (tmp_path / "cut.wbrun").write_bytes((tmp_path / "good.wbrun").read_bytes()[:200])
    (tmp_path / "folder.wbrun").mkdir()
    panel = wb.compare(a_run("shown")).plot()
    panel._watched = True
    assert panel._describe()["files"] == ["good.wbrun"]
    assert [call(panel, "open", name="good.wbrun")["result"] for _ in range(2)] == [1, 0]
