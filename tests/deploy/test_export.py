import os
import subprocess
import sys
from itertools import islice

import pytest

import reidmix
from reidmix import InputError
from reidmix.deploy import graphs
from reidmix.jobs import export as export_job
from reidmix.media.listing import walk_images
from reidmix.runtime.engines import TELEMETRY_OPT_OUT_ENV, import_runtime


@pytest.fixture(scope="module")
def onnx_file(fitted, tmp_path_factory):
    return reidmix.export(tmp_path_factory.mktemp("exports") / "my model.ONNX", fitted).path


@pytest.mark.parametrize(("model", "name"), [("run", "moda.onnx"), ("ramoe_run", "ramoe.xml")])
def test_export_matches_model_at_any_batch_size(request, sites, tmp_path, model, name):
    source, images = request.getfixturevalue(model), [*walk_images(sites[3]), *walk_images(sites[0])][:33]
    reidmix.export(tmp_path / name, source)
    expected = reidmix.load(source, precision="fp32").embed(images)
    exported = reidmix.load(tmp_path / name, precision="fp32")
    for size in (1, 2, 33):
        assert (exported.embed(images, batch_size=size) * expected).sum(1).min() >= 0.9999
    assert {path.suffix for path in tmp_path.iterdir()} == ({".xml", ".bin"} if name.endswith("xml") else {".onnx"})
    exported = reidmix.load(tmp_path / name, precision="fp32")
    for path in tmp_path.iterdir():  # overwrite in place, before the workers' runtime is built
        path.write_bytes(bytes(path.stat().st_size))
    assert (exported.embed(images) * expected).sum(1).min() >= 0.9999


def test_sigint_is_handled_after_another_thread_frees_export(tuned_run, tmp_path):
    script = """
import gc, signal, sys, threading, reidmix
encoders = [reidmix.load(sys.argv[1])]
thread = threading.Thread(target=lambda: (encoders.clear(), gc.collect()))
thread.start()
thread.join()
signal.signal(signal.SIGINT, lambda *_: print("caught"))
signal.raise_signal(signal.SIGINT)
"""
    path = reidmix.export(tmp_path / "model.xml", tuned_run).path
    process = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert process.returncode == 0
    assert process.stdout == "caught\n"


def test_comparison_passes_unsplit_batches_to_graph(onnx_file, fitted, monkeypatch):
    monkeypatch.setattr("reidmix.models.encoder.get_worker_count", lambda images: 2 if images > 5 else 1)
    model, exported, batch_sizes = reidmix.load(fitted, precision="fp32"), reidmix.load(onnx_file), []
    run = exported.model.network.run
    exported.model.network.run = lambda pixels: batch_sizes.append(len(pixels)) or run(pixels)
    export_job._compare_encoders(onnx_file, model, exported, export_job._split_crops([], False)[1], [])
    assert batch_sizes == [1, 2, 33]


def test_onnx_export_runs_without_torch(onnx_file):
    script = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
assert session.get_inputs()[0].shape == ["batch", 3, 32, 16], session.get_inputs()[0].shape
embeddings, = session.run(None, {"images": numpy.random.rand(5, 3, 32, 16).astype("f")})
assert numpy.allclose(numpy.linalg.norm(embeddings, axis=1), 1, atol=1e-5) and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, onnx_file], check=True, env=os.environ | TELEMETRY_OPT_OUT_ENV)


def test_export_keeps_thresholds_and_training_data_hashes(onnx_file, fitted, sites):
    assert reidmix.load(onnx_file).model.header.thresholds == reidmix.load(fitted).model.header.thresholds
    with pytest.raises(InputError, match="training data"):
        reidmix.evaluate(sites[0], onnx_file)


def test_export_contains_no_source_code_path(onnx_file):
    assert os.fsencode(reidmix.__path__[0]) not in onnx_file.read_bytes()


@pytest.mark.parametrize("name", ["small.onnx", "small.xml"])
def test_int8_export_prints_map_change(command, tuned_run, crowd, sites, tmp_path, name):
    args = ("--model", tuned_run, "--int8", "--crops", crowd, "--validate", sites[3])
    status, output, _ = command("export", "--out", tmp_path / name, *args)
    original_scores, exported_scores = (
        reidmix.evaluate(sites[3], reidmix.load(model_path, precision="fp32"))
        for model_path in (tuned_run, tmp_path / name)
    )
    assert status == 0
    assert output.startswith(str(tmp_path / name))
    assert output.split()[-3:-1] == [f"{scores.mean['map']:.1f}" for scores in (original_scores, exported_scores)]
    assert b"QuantizeLinear" in (content := (tmp_path / name).read_bytes()) or b"FakeQuantize" in content


def test_mismatched_export_preserves_existing_file(monkeypatch, onnx_file, fitted, tmp_path):
    def write_mismatched_graph(model, path, _):
        graph = import_runtime("onnx").load(onnx_file, format="protobuf")
        next(node for node in graph.graph.node if node.op_type == "Sub").op_type = "Add"
        path.write_bytes(graph.SerializeToString())

    monkeypatch.setattr(export_job, "write_graph", write_mismatched_graph)
    (output_path := tmp_path / "m.onnx").write_text("earlier")
    with pytest.raises(InputError, match="differ from the model"):
        reidmix.export(output_path, fitted, overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_invalid_input_errors_name_cause(monkeypatch, onnx_file, fitted, crowd, tmp_path):
    (tmp_path / "existing.bin").write_text("existing")
    (tmp_path / "truncated.onnx").write_bytes(onnx_file.read_bytes()[:999])
    monkeypatch.setattr(graphs, "MAX_WEIGHT_BYTES", 9)
    for message, call in {
        "must name a .onnx": lambda: reidmix.export(tmp_path / "m.pt", fitted),
        "needs --crops": lambda: reidmix.export(tmp_path / "m.onnx", fitted, int8=True),
        "existing.bin: exists": lambda: reidmix.export(tmp_path / "existing.xml", fitted),
        "the export limit is": lambda: reidmix.export(tmp_path / "m.onnx", fitted),
        "truncated.onnx: damaged": lambda: reidmix.load(tmp_path / "truncated.onnx"),
        "can only embed": lambda: reidmix.Gallery(tmp_path / "g").index(crowd, model=onnx_file),
        "from an export": lambda: reidmix.adapt(crowd, tmp_path / "a.safetensors", onnx_file),
    }.items():
        with pytest.raises(InputError, match=message):
            call()
    assert {path.name for path in tmp_path.iterdir()} == {"existing.bin", "truncated.onnx"}


def test_crops_accepts_generator(tuned_run, sites, tmp_path):
    with pytest.raises(InputError, match="images of people, not 5"):
        reidmix.export(tmp_path / "m.onnx", tuned_run, int8=True, crops=islice(walk_images(sites[0]), 5))


def test_openvino_telemetry_is_disabled(monkeypatch):
    monkeypatch.delenv("OPENVINO_TELEMETRY_OPTOUT", raising=False)
    assert import_runtime("openvino_telemetry").Telemetry.opted_out_by_env()
