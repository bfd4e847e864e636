import shutil

import numpy as np
import pytest

import reidmix
from reidmix.data.reading import read_dataset
from reidmix.evaluation.details import compute_details
from reidmix.evaluation.targets import Target
from support.injection_payload import INJECTION_PAYLOAD


def test_details_are_consistent_with_scores(run, sites):
    target = Target.from_encoder(read_dataset(sites[3]), reidmix.load(run))
    details = compute_details(target)
    assert details.best[0].average_precision >= target.compute_scores().map >= details.worst[0].average_precision
    assert details.positive_counts.sum() == 32 * 2
    assert details.negative_counts.sum() == 32 * 28
    for ranked_list in details.best + details.worst:
        assert [match.is_correct for match in ranked_list.matches] == [
            match.sample.person == ranked_list.query.person for match in ranked_list.matches
        ]
        assert not any(
            match.is_correct and match.sample.camera == ranked_list.query.camera for match in ranked_list.matches
        )
        assert ([match.is_correct for match in ranked_list.matches] + [True]).index(True) == min(
            ranked_list.first_match_rank - 1, 10
        )
    np.testing.assert_allclose(np.sum(list(details.weights.values()), 1), [1, 1], atol=1e-5)


@pytest.mark.parametrize(("model", "voters"), [("run", ["block 4", "block 5"]), ("ramoe_run", ["weight"])])
def test_report_is_self_contained_and_escapes_names(open_page, request, sites, tmp_path, model, voters):
    site = shutil.copytree(sites[3], tmp_path / INJECTION_PAYLOAD)
    for person in list(site.iterdir()):
        person.rename(site / f'{person.name}" onload="alert(1)')
    (scores,) = reidmix.evaluate(site, request.getfixturevalue(model), report=tmp_path / "report.html").targets
    shutil.rmtree(site)

    page = open_page(tmp_path / "report.html")
    assert page.locator("#scores tbody tr > *").all_inner_texts()[:2] == [INJECTION_PAYLOAD, f"{scores.map:.1f}"]
    assert page.locator("#relevance tbody td:nth-child(2)").all_inner_texts() == voters
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 2 + 2 * 5 * 11
