import numpy as np
import pytest

from ml.clinical.anatomy import disc_angle, sectors
from ml.clinical.exams import SECTORS
from ml.clinical.grids import BLIND_SPOT, GRIDS, Pattern
from ml.clinical.indices import as_24_2, general_height, indices
from ml.clinical.norms import normal, normal_at, norms

P24 = Pattern.P24_2


@pytest.mark.parametrize("pattern", Pattern)
def test_a_normal_field_has_no_deviation_at_any_age(pattern):
    ages = np.array([25, 60, 90])
    found = indices(pattern, np.nan_to_num(normal(pattern, ages)), ages)
    assert np.allclose([found.md, found.psd, found.vfi - 100], 0)
    assert not found.td_level.any()
    assert tuple(np.flatnonzero(np.isnan(found.td[0]))) == BLIND_SPOT[pattern]


def test_normal_values_are_the_published_ones():
    assert np.nanmean(normal(P24, 60)) == pytest.approx(30.0, abs=0.1)
    assert np.nanmean(norms(P24).slope) == pytest.approx(-0.062, abs=0.002)
    assert np.nanmean(normal(Pattern.P10_2, 60)) == pytest.approx(32.7, abs=0.1)


@pytest.mark.parametrize("pattern", [Pattern.P24_2C, Pattern.P30_2])
def test_shared_places_have_the_24_2s_norms(pattern):
    np.testing.assert_allclose(as_24_2(pattern, normal(pattern, 70)), normal(P24, 70))


def test_an_octopus_reads_4_db_lower():
    assert normal_at(0, 0, 50) - normal(Pattern.G1, 50)[0] == pytest.approx(4, abs=0.05)


def test_diffuse_loss_moves_md_but_not_the_pattern_or_vfi():
    found = indices(P24, normal(P24, 60) - 8, 60)
    assert (found.md, found.general_height, found.psd, found.vfi) == pytest.approx((-8, -8, 0, 100))
    assert found.td_level.max() == 4
    assert not found.pd_level.any()


def test_vfi_weighs_the_centre_most_and_a_blind_field_scores_zero():
    fields = np.tile(normal(P24, 60), (3, 1))
    fields[0, GRIDS[P24].index((3, 3))] = fields[1, GRIDS[P24].index((-27, 3))] = fields[2] = -1
    centre, edge, blind = indices(P24, fields, 60).vfi
    assert (100 - centre) / (100 - edge) == pytest.approx(3.29 / 0.45)
    assert blind == pytest.approx(0)


@pytest.mark.parametrize(("points", "rank"), [(52, 7), (68, 10), (3, 1)])
def test_general_height_is_the_85th_percentile(points, rank):
    assert general_height(np.append(-np.arange(1.0, points + 1), np.nan)) == -rank


def test_unmeasured_points_are_left_out_and_an_empty_field_has_no_indices():
    fields = np.tile(normal(P24, 60) - 3, (2, 1))
    fields[0, ::2] = fields[1] = np.nan
    found = indices(P24, fields, 60)
    assert found.md[0] == pytest.approx(-3)
    assert np.isnan([found.md[1], found.psd[1], found.vfi[1]]).all()


def test_sectors_are_garway_heaths():
    numbers = {name: list(np.flatnonzero(sectors(P24) == i) + 1) for i, name in enumerate(SECTORS)}
    assert numbers == {
        "temporal": [23, 24, 25, 32, 33, 34],
        "superotemporal": [29, 30, 31, 38, 39, 40, 41, 42, 47, 48],
        "superonasal": [28, 37, 43, 45, 46, 49, 50, 51, 52, 53, 54],
        "nasal": [18, 27, 36, 44],
        "inferonasal": [1, 2, 3, 4, 5, 9, 10, 17],
        "inferotemporal": [6, 7, 8, 11, 12, 13, 14, 15, 16, 19, 20, 21, 22],
    }


@pytest.mark.parametrize("pattern", Pattern)
def test_the_upper_field_enters_the_lower_disc(pattern):
    x, y = np.transpose(GRIDS[pattern])
    assert ((disc_angle(x, y) > 180) == (y > 0)).all()
