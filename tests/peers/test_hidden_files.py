"""Triton serves a model that has a history and a draft as if they were not there."""

import shutil
from pathlib import Path

from tests.peers.servers import both
from workbench._models.repository import ModelFolder, config_history
from workbench._models.repository.config_draft import Draft, replace_draft


def test_triton_ignores_the_history_and_the_draft(peers, tmp_path):
    folder = ModelFolder(tmp_path / "models" / "add_sub")
    shutil.copytree(Path(__file__).parents[2] / "model_repository" / "add_sub", folder.path)
    config_history.record(folder, ["max_batch_size: 1", "max_batch_size: 2"])
    replace_draft(folder, None, Draft("max_batch_size: 3", ""))
    with both(peers, folder.path.parent) as (triton, _):
        assert triton.call("GET", "/v2/models/add_sub/config").json["max_batch_size"] == 32
        assert "config-" not in triton.log.read_text().replace("backend-config-", "")
