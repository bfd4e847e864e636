import json
import shutil

import pytest

import reidmix
from reidmix import InputError
from reidmix.protocols import definitions, published
from reidmix.protocols.results import Cell, Results
from reidmix.training.logger import MetricsLogger
from support import layouts
from support.tiny_clip import TINY_CLIP, write_clip

SMALL_TARGETS = ["PRID", "GRID", "VIPeR", "i-LIDS"]


@pytest.fixture(scope="module")
def benchmarks(tmp_path_factory):
    root = tmp_path_factory.mktemp("benchmarks")
    large_dataset_writers = (
        layouts.write_market,
        layouts.write_msmt17,
        layouts.write_duke,
        layouts.write_cuhk02,
        layouts.write_cuhk03_mat,
        layouts.write_sysu_crops,
    )
    for write_dataset in (
        *large_dataset_writers,
        layouts.write_cuhk01,
        layouts.write_viper,
        layouts.write_prid,
        layouts.write_grid,
        layouts.write_ilids,
    ):
        write_dataset(root)
    return root


@pytest.fixture
def protocol(benchmarks, tiny, tiny_cnn_settings, tmp_path, monkeypatch):
    monkeypatch.setattr(MetricsLogger, "write_curves", lambda _: None)  # plotting is slower than these runs

    def run_protocol(name, data=benchmarks, **options):
        uses_cnn = any("ramoe" in str(argument) for argument in (name, *options.values()))
        return reidmix.protocol(
            name, data, tmp_path / "out", **{"settings": tiny_cnn_settings if uses_cnn else tiny, "steps": 1} | options
        )

    return run_protocol


@pytest.mark.parametrize(
    ("name", "variants", "targets", "source_count"),
    [
        ("moda-1", ["MoDA"], SMALL_TARGETS, 4),
        ("moda-2", ["MoDA"], ["CUHK03", "MSMT17", "Market-1501"], 3),
        ("moda-3", ["MoDA"], ["CUHK03", "MSMT17", "Market-1501"], 3),
        ("ramoe-1", ["Baseline", "RaMoE"], SMALL_TARGETS, 5),
        ("ramoe-2", ["Baseline", "RaMoE"], SMALL_TARGETS, 4),
        ("ramoe-3", ["Baseline", "RaMoE"], ["Market-1501", "DukeMTMC-reID", "CUHK03", "MSMT17"], 3),
        ("three-source", ["MoDA"], SMALL_TARGETS, 3),
    ],
)
def test_protocol_runs_end_to_end(protocol, tmp_path, name, variants, targets, source_count):
    results = protocol(name)
    assert [(c.variant, c.target) for c in results.cells] == [(v, t) for v in variants for t in targets]
    for cell in results.cells:
        run_request = json.loads((tmp_path / "out" / cell.seeds[0]["run"] / "run.json").read_text())["request"]
        assert len(run_request["sources"]) == source_count
        assert cell.seeds[0]["name"] not in run_request["sources"]
        assert run_request["recipe"]["data"]["images"] == ("train" if name == "moda-2" else "all")
        assert cell.published is None  # the miniature datasets differ from the papers'
    assert json.loads((tmp_path / "out" / f"{name}.json").read_text())["cells"][0]["seeds"] == results.cells[0].seeds
    assert "runs took 1 steps" in (tmp_path / "out" / f"{name}.md").read_text()


@pytest.mark.parametrize(
    ("ablation", "run_count"),
    [
        ("moda-table-3", 6),
        ("moda-table-8", 5),
        ("ramoe-table-4", 2),
        ("ramoe-table-5", 4),
        ("ramoe-table-6", 6),
        ("ramoe-table-7", 4),
    ],
)
def test_ablation_has_published_cells_and_shares_runs(protocol, tmp_path, monkeypatch, ablation, run_count):
    monkeypatch.setattr(published, "matches_published_dataset", lambda _: True)
    results = protocol(definitions.ABLATIONS[ablation].paper_protocol, ablation=ablation)
    assert {(cell.variant, cell.target): cell.published for cell in results.cells} == published.TABLES[ablation]
    assert len(list((tmp_path / "out" / "runs").iterdir())) == run_count
    assert "as published" in results.to_markdown()


def test_table_7_varies_first_voting_block(protocol, tiny, tmp_path):
    write_clip(tmp_path / "deep", TINY_CLIP | {"vision_cfg": TINY_CLIP["vision_cfg"] | {"layers": 12}})
    results = protocol("moda-2", ablation="moda-table-7", settings=tiny | {"model.backbone": str(tmp_path / "deep")})
    assert {(cell.variant, cell.target) for cell in results.cells} == published.TABLES["moda-table-7"].keys()
    models = [reidmix.load(tmp_path / "out" / cell.seeds[0]["run"]).model for cell in results.cells]
    assert [model.network.voter_names[0] for model in models] == [f"block {n}" for n in (1, 4, 6, 10, 12)]


def test_leave_one_out_with_user_sites_and_seeds_resumes(protocol, sites, monkeypatch):
    results = protocol("leave-one-out", sites[0].parent, method="ramoe", seeds=2)
    assert [cell.target for cell in results.cells[:4]] == ["car-park", "mall", "station", "street"]
    assert results.cells[0].sources == ["mall", "station", "street"]
    assert results.cells[0].seeds[0]["map"] != results.cells[0].seeds[1]["map"]
    monkeypatch.delattr("reidmix.protocols.scoring.load")
    monkeypatch.delattr("reidmix.jobs.train.create_method")
    assert protocol("leave-one-out", sites[0].parent, method="ramoe", seeds=2) == results


def test_missing_datasets_are_listed_before_training(protocol, tmp_path):
    layouts.write_market(tmp_path / "data")
    with pytest.raises(
        InputError, match=r"needs DukeMTMC-reID, CUHK03, MSMT17, PRID, GRID, VIPeR, i-LIDS.*\n.*withdrawn"
    ):
        protocol("ramoe-2", tmp_path / "data")
    assert not (tmp_path / "out").exists()


def test_target_leak_is_detected_before_training(protocol, sites, tmp_path):
    for site in sites[:2]:
        shutil.copytree(site, tmp_path / "data" / site.name)
    shutil.copy(next(sites[0].rglob("*.jpg")), tmp_path / "data/mall/mall-000/cam1/3.jpg")
    with pytest.raises(InputError, match="are also in"):
        protocol("leave-one-out", tmp_path / "data")
    assert not (tmp_path / "out").exists()


def test_table_averages_targets_per_seed_and_escapes_names():
    def create_cell(target, map_values, published_scores):
        return Cell("A", target, [], published_scores, [{"map": value, "rank1": 50} for value in map_values])

    table = Results(
        "p", None, [create_cell("<b>|x", [10, 20], (1.0, None)), create_cell("y", [40, 30], None)], []
    ).to_markdown()
    assert "| Model | \\<b\\>\\|x | y | Mean |" in table
    assert "| A | 15.0 ± 7.1 / 50.0 ± 0.0 | 35.0 ± 7.1 / 50.0 ± 0.0 | 25.0 ± 0.0 / 50.0 ± 0.0 |" in table
    assert "| A, as published | 1.0 |  |  |" in table


def test_ramoe_variants_share_embeddings_and_match_evaluate(protocol, sites, tmp_path, monkeypatch):
    original_encode, calls = reidmix.Encoder.encode_distributed, []
    monkeypatch.setattr(reidmix.Encoder, "encode_distributed", lambda *args: calls.append(1) or original_encode(*args))
    cells = protocol("leave-one-out", sites[0].parent, ablation="ramoe-experts").cells
    assert len(cells) == 4 * 7
    assert len(calls) == 4 * 3
    for variant, settings in (
        ("Ensemble", {"model.voting": False}),
        ("Expert mall", {"model.expert": "mall"}),
        ("RaMoE", {}),
    ):
        cell = next(cell for cell in cells if cell.variant == variant)
        model = reidmix.load(tmp_path / "out" / cell.seeds[0]["run"], settings=settings)
        assert cell.seeds[0]["map"] == reidmix.evaluate(sites[0].parent / cell.target, model).mean["map"]


def test_validation_column_is_excluded_from_mean_and_needs_no_retraining(protocol, benchmarks, sites, monkeypatch):
    base_results = protocol("moda-2")
    monkeypatch.delattr("reidmix.jobs.train.create_method")
    results = protocol("moda-2", validate=sites[3])
    (header, _, row), (base_header, _, base_row) = (r.to_markdown().splitlines()[4:7] for r in (results, base_results))
    scores = [cell.seeds[0] for cell in results.cells if cell.is_validation]
    means = [sum(cell_scores[key] for cell_scores in scores) / 3 for key in ("map", "rank1")]
    assert header == f"{base_header} {sites[3].name} (validation) |"
    assert row == base_row + " {:.1f} / {:.1f} |".format(*means)
    with pytest.raises(InputError, match="as a source or target"):
        protocol("moda-1", validate=next(benchmarks.glob("VIPeR*")))
