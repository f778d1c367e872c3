import subprocess
import sys
from importlib import import_module

import pytest
from IPython.core.error import UsageError

from workbench._notebook import magics


def test_loading_the_extension_imports_nothing_heavy():
    code = (
        "import sys; from IPython import InteractiveShell\n"
        "shell = InteractiveShell.instance(); shell.run_line_magic('load_ext', 'workbench')\n"
        "assert shell.find_line_magic('workbench') and shell.find_cell_magic('pbtxt')\n"
        "print(*{'anywidget', 'grpc', 'numpy', 'plotly', 'tensorflow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


@pytest.mark.parametrize(("module", "name"), [view[:2] for view in magics._LIVE_VIEWS])
def test_each_live_view_names_the_module_that_defines_its_class(module, name):
    assert getattr(import_module(module), name).__module__ == module


def test_the_app_is_the_same_however_its_server_is_named(server, monkeypatch):
    shown, commands = [], magics.WorkbenchMagics()
    monkeypatch.setattr(magics, "display", shown.append)
    for line in ["", f" {server.repository}", f'"{server.repository}"']:
        commands.workbench(line)
    assert shown[0]._server is server
    assert shown == [shown[0]] * 3


def test_pbtxt_asks_for_a_name():
    with pytest.raises(UsageError, match="%%pbtxt mnist"):
        magics.WorkbenchMagics().pbtxt("", "max_batch_size: 4")
