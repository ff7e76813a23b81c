"""What a notebook shows for the parts of a result."""

import pytest

from autoreg import Action, Estimate, Finding
from autoreg.diagnosis.findings import Findings

FINDING = Finding("leakage", "warning", "Column id gives the target away.", (Action("Drop it."),))


def test_findings_read_as_text_when_indexed_or_sliced():
    pretty, findings = pytest.importorskip("IPython.lib.pretty").pretty, Findings([FINDING])
    assert pretty(findings[0]) == "warning: leakage. Column id gives the target away.\n  -> Drop it."
    assert "Finding(" not in pretty(findings[:1])


def test_findings_point_to_no_method_that_they_lack():
    assert ".plot(" not in Findings([FINDING])._repr_html_()


def test_estimates_read_as_figures_within_a_mapping():
    assert repr({"age": Estimate(0.123456, 0.1, 0.15)}) == "{'age': 0.1235 (0.1 to 0.15)}"
