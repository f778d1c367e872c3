"""Some of the API's own tests again, with each server in a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

# Each file, with the words in the names of its tests that cross to the server in a new way.
AGAIN = {
    "models/adding/test_files.py": ["next_version", "folder_of_python", "refused"],
    "api/test_serving.py": ["leaves_no_thread", "never_swapped", "load_that_hangs", "forgets"],
    "debug/test_comparison.py": ["old_version", "live_keras_model"],
    "debug/test_probe.py": ["each_steps", "failing_step"],
    "deploy/test_export.py": ["tuned_savedmodel"],
    "models/doctor/test_folders.py": ["mended_member", "external_weights"],
    "lab/test_observing.py": ["a_trace", "live_timeline", "kept_by_name"],
    "debug/replay/test_captures.py": ["its_traceback", "its_source"],
    "debug/replay/test_debugger.py": ["as_it_was", "failed_load", "cannot_be_replayed"],
    "lab/simulation/test_live.py": ["measurements_are_kept", "the_tuner", "made_up_inputs"],
    "notebook/panels/test_panels.py": ["every_panel", "timer_runs", "second_dashboard"],
}


@pytest.mark.slow
@pytest.mark.parametrize("file", AGAIN)
def test_they_pass(file, tmp_path):
    command = [sys.executable, "-m", "pytest", "-v", "-p", "tests.server.process.plugin"]
    command += [f"--basetemp={tmp_path}", "-m", "", "-k", " or ".join(AGAIN[file]), f"tests/{file}"]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [words for words in AGAIN[file] if words not in done.stdout] == []
