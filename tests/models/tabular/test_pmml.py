"""The files hold the coefficients of fitted scikit-learn models, which give the answers."""

import subprocess
import sys

import numpy as np
import pytest

import workbench as wb
from tests.models.tabular.tables import (
    AMOUNT,
    COLOUR,
    COLUMNS,
    SPECIES,
    X,
    assert_answers,
    failed_rows,
    first_rows,
    place,
)

pytestmark = [pytest.mark.extra("pmml", "pypmml", "jpype"), pytest.mark.extra("sklearn")]

PMML = """<?xml version="1.0" encoding="UTF-8"?>
<PMML xmlns="http://www.dmg.org/PMML-4_4" version="4.4">
  <Header/>
  <DataDictionary>{fields}</DataDictionary>
  <RegressionModel {kind}>
    <MiningSchema><MiningField name="y" usageType="target"/>{schema}</MiningSchema>
    {tables}
  </RegressionModel>
</PMML>
"""


def field(name, values=()):
    kind = 'optype="categorical" dataType="string"'
    if not len(values):
        kind = 'optype="continuous" dataType="double"'
    listed = "".join(f'<Value value="{value}"/>' for value in values)
    return f'<DataField name="{name}" {kind}>{listed}</DataField>'


def terms(names, coefficients):
    pairs = zip(names, coefficients, strict=True)
    return "".join(f'<NumericPredictor name="{name}" coefficient="{c}"/>' for name, c in pairs)


def document(kind, inputs, classes, tables):
    fields = "".join(field(*each) for each in (inputs | {"y": classes}).items())
    schema = "".join(f'<MiningField name="{name}"/>' for name in inputs)
    return PMML.format(kind=kind, fields=fields, schema=schema, tables=tables)


def test_a_classifier_of_numbers_and_text_answers_as_its_source_does(server):
    from sklearn.linear_model import LogisticRegression

    encoded = np.column_stack([X[:, :2], COLOUR == "grün"])
    own = LogisticRegression().fit(encoded, SPECIES)
    tables = "".join(
        f'<RegressionTable targetCategory="{name}" intercept="{intercept}">'
        f"{terms(['size', 'speed'], weights[:2])}"
        f'<CategoricalPredictor name="colour" value="grün" coefficient="{weights[2]}"/>'
        "</RegressionTable>"
        for name, intercept, weights in zip(own.classes_, own.intercept_, own.coef_, strict=True)
    )
    kind = 'functionName="classification" normalizationMethod="softmax"'
    text = document(
        kind, {"size": (), "colour": ["grün", "red"], "speed": ()}, own.classes_, tables
    )
    place(server, "animals", "model.pmml").write_text(text, "utf-8-sig", newline="\r\n")
    model, inputs = server.load("animals"), first_rows(COLUMNS)
    expected = {"prediction": own.predict(encoded), "probabilities": own.predict_proba(encoded)}
    assert_answers(model, inputs, **expected)

    inputs["colour"][2], inputs["size"][5] = "blue", np.inf
    failed = failed_rows(model, inputs)
    assert list(failed) == [2, 5]
    assert "'blue'" in failed[2]


def test_a_regression_of_numbers_takes_a_matrix(server):
    from sklearn.linear_model import Ridge

    own = Ridge().fit(X, AMOUNT)
    table = f'<RegressionTable intercept="{own.intercept_}">{terms("abc", own.coef_)}'
    inputs = dict.fromkeys("abc", ())
    text = document('functionName="regression"', inputs, (), table + "</RegressionTable>")
    place(server, "line", "model.pmml").write_text(text)
    assert_answers(server.load("line"), X, prediction=own.predict(X))


def test_a_damaged_file_is_named(server):
    place(server, "cut", "model.pmml").write_text('<PMML version="4.4"><DataDictionary>')
    with pytest.raises(wb.WorkbenchError, match=r"cannot read .*model\.pmml"):
        server.load("cut")


def test_without_java_it_says_what_to_install(tmp_path):
    script = """
import pathlib, jpype._jvmfinder
from workbench._models.backends.tabular.pmml import PmmlBackend

jpype._jvmfinder.JVMFinder.find_libjvm = lambda self, folder: None
PmmlBackend.open(pathlib.Path("model.pmml"), None, 1)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "LoadError: this model needs Java" in done.stderr
