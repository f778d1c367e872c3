"""What users and clients write stays text, and names stay inside the repository."""

import json
import re
from pathlib import Path
from urllib.parse import quote

import pytest
from prometheus_client.parser import text_string_to_metric_families

import workbench
from tests.server.protocol import rig
from tests.server.protocol.rig import call
from tests.server.runtime.models import ROW

AWKWARD = '"} 1\nforged{a="\\ <b>é'


def test_names_and_tags_cannot_forge_a_metric(server):
    name = 'a"} 1 <b>é'
    model = server.add(name, lambda x: x, example=ROW)
    tag = json.dumps(AWKWARD, ensure_ascii=False)
    model.apply(f'{model.config_text}metric_tags {{ key: "team" value: {tag} }}')
    page = call(server.metrics_url, "GET", "/metrics").body.decode()
    families = {family.name: family for family in text_string_to_metric_families(page)}
    (sample,) = families["nv_inference_count"].samples
    assert sample.labels == {"model": name, "version": "1", "_team": AWKWARD}
    model.apply(f'{model.config_text}metric_tags {{ key: {tag} value: "" }}')
    page = call(server.metrics_url, "GET", "/metrics").body.decode()
    assert {family.name for family in text_string_to_metric_families(page)} == families.keys()


def test_a_client_cannot_forge_a_log_line_or_a_header(server, caplog):
    caplog.set_level("DEBUG", "workbench")
    call(server.http_url, "POST", "/v2/logging", {"log_verbose_level": 1})
    for path in ("/v2/models/%s/infer", "/v2/repository/models/%s/load"):
        reply = call(server.http_url, "POST", path % quote("a\r\nForged: 1"), {})
        assert reply.status in (400, 404)
        assert "Forged" not in reply.headers
    assert any("Forged" in message for message in caplog.messages)
    assert not any("\n" in message for message in caplog.messages)


def test_no_panel_has_a_way_to_turn_text_into_markup():
    scripts = list(Path(workbench.__file__).parent.rglob("*.js"))
    sinks = r"innerHTML|outerHTML|insertAdjacentHTML|document\.write|srcdoc|ContextualFragment"
    assert len(scripts) > 20
    assert [each.name for each in scripts if re.search(sinks, each.read_text("utf-8"))] == []


@pytest.fixture
def beside(tmp_path):
    """A server, with a model that lies beside its repository."""
    rig.store_doubler(tmp_path, "outside")
    rig.store_doubler(tmp_path / "models")
    with rig.start(tmp_path / "models") as server:
        yield server


def test_no_name_reaches_a_model_outside_the_repository(beside, tmp_path):
    def load(name, config=None):
        body = {"parameters": {"config": json.dumps(config)}} if config else {}
        path = f"/v2/repository/models/{quote(name, safe='')}/load"
        reply = call(beside.http_url, "POST", path, body)
        assert reply.status == 400
        return reply.json["error"]

    for name in ("../outside", "..\\outside", str(tmp_path / "outside"), ".."):
        assert "cannot be a model's name" in load(name)
        step = {"model_name": name, "model_version": -1}
        ensemble = {"platform": "ensemble", "ensemble_scheduling": {"step": [step]}}
        assert "cannot be a model's name" in load("double", ensemble)
    for file in ("../../../outside/1/model.onnx", str(tmp_path / "outside/1/model.onnx")):
        config = {"backend": "onnxruntime", "default_model_filename": file}
        assert "outside the model's folder" in load("double", config)
    assert [entry.name for entry in beside._core._runtime.serving()] == ["double", "pair"]
