"""The units and everyday words that every reader shares."""

import pytest

from gateway.record.findings import Unreadable
from gateway.terminology import synonyms, units
from ml.clinical.exams import Eye, Strategy


@pytest.mark.parametrize(
    ("name", "text", "unit", "value"),
    [
        ("md", "\N{MINUS SIGN}4,1", "decibels", -4.1),
        ("false_negative_pct", "N/A", "%", None),
        ("fixation_loss_pct", "3 of 12", "", 25),
        ("fixation_loss_pct", "0/0", "", None),
        ("duration_s", "0:06:32", "", 392),
        ("duration_s", "5 min", "s", 300),
        ("acuity_logmar", "6/60", "", 1),
        ("acuity_logmar", "20/20-2", "", 0),
        ("acuity_logmar", "70", "letters", 0.3),
        ("acuity_logmar", "HM", "", 2.3),
        ("iop", "2", "kPa", 15.00124),
        ("rnfl_mean", "85", "µm", 85),
        ("rim_area", "1.2", "mm²", 1.2),
        ("oct_signal", "8/10", "", 8),
        ("stimulus_size", "III, white", "", 3),
    ],
)
def test_a_value_is_given_in_its_measures_own_unit(name, text, unit, value):
    assert units.parse(name, text, unit) == value


@pytest.mark.parametrize(
    ("name", "text", "unit"),
    [
        ("md", "4", "mmHg"),
        ("md", "1/2", ""),
        ("md", "1e1", ""),
        ("cct", "1,050", ""),
        ("fixation_loss_pct", "5/3", ""),
        ("acuity_logmar", "0", "decimal"),
        ("acuity_logmar", "20/0", ""),
        ("acuity_logmar", "0.5", units.UNSTATED),
    ],
)
def test_what_does_not_fit_or_is_ambiguous_is_refused(name, text, unit):
    with pytest.raises(Unreadable):
        units.parse(name, text, unit)


@pytest.mark.parametrize(
    ("texts", "eyes"),
    [
        (["OD", "o.d.", "R", "RE", "Rt eye", "Visual field (right)"], (Eye.OD,)),
        (["OS", "L", "le", "LT", "HVF_LEFT"], (Eye.OS,)),
        (["OU", "B", "both eyes", "right and left"], (Eye.OD, Eye.OS)),
        (["", "re-test", "bright", "eye", "1"], ()),
    ],
)
def test_the_words_for_eyes(texts, eyes):
    assert {synonyms.eyes(text) for text in texts} == {eyes}


def test_the_more_specific_name_wins():
    assert [synonyms.pattern(text) for text in ("Central 24-2C", "24-2", "C-30-2", "60-4")] == [
        "24-2C",
        "24-2",
        "30-2",
        None,
    ]
    named = [synonyms.strategy(text) for text in ("SITA-Faster", "SITA Fast", "SITA-SWAP", "SITA")]
    assert named == [Strategy.SITA_FASTER, Strategy.SITA_FAST, Strategy.SWAP, None]
