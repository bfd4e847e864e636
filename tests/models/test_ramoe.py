import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

import reidmix
from reidmix import InputError
from reidmix.data.reading import read_dataset
from reidmix.evaluation.targets import Target
from reidmix.media.images import read_image
from reidmix.media.listing import expand_image_paths
from reidmix.media.tensors import load_batch
from reidmix.models.backbones.cnn import Cnn
from reidmix.models.ramoe import Experts


@pytest.mark.parametrize("name", ["resnet18", "test_resnet", "test_efficientnet", "mobilenetv3_small_050"])
def test_last_stride_one_doubles_final_feature_map(name):
    pixels = torch.rand(1, 3, 256, 128)
    feature_maps = [Cnn(name, stride, False, torch.float32).net.forward_features(pixels).shape[2:] for stride in (1, 2)]
    assert feature_maps == [(16, 8), (8, 4)]


def test_error_names_unknown_or_unsupported_backbone():
    for name, message in (("resnet5", "not a timm model; try resnet50"), ("vit_tiny_patch16_224", "not a CNN")):
        with pytest.raises(InputError, match=message):
            Cnn(name, 1, False, torch.float32)


@pytest.mark.pretrained
def test_default_backbone_matches_torchvision_resnet50():
    import torchvision

    from reidmix.models.backbones.hub import resolve_backbone_file

    reference = torchvision.models.resnet50().eval()
    reference.load_state_dict(load_file(resolve_backbone_file("timm/resnet50.tv_in1k", "model.safetensors")))
    reference.layer4[0].conv2.stride = reference.layer4[0].downsample[0].stride = (1, 1)
    reference.fc, pixels = nn.Identity(), torch.rand(1, 3, 128, 64)
    expected = reference(torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(pixels))
    torch.testing.assert_close(Cnn("resnet50.tv_in1k", 1, True, torch.float32)(pixels), expected, atol=1e-4, rtol=1e-4)


def test_expert_statistics_use_only_own_source():
    torch.manual_seed(0)
    experts, rows = Experts(6, 4, 2), [slice(5, 12), slice(0, 5)]
    raw = experts(torch.randn(12, 6) + torch.arange(12)[:, None])
    normalized = experts.normalize_features(raw, rows)
    for k, own_rows in enumerate(rows):
        norm = nn.BatchNorm1d(4)
        torch.testing.assert_close(normalized[own_rows, k], norm(raw[own_rows, k]))
        torch.testing.assert_close(experts.normalize_features(raw)[:, k], norm.eval()(raw[:, k]))
    other_source_expected = (raw[:5, 0] - raw[5:, 0].mean(0)) / raw[5:, 0].std(0, correction=0)
    torch.testing.assert_close(normalized[:5, 0], other_source_expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("weighting", ["softmax", "sigmoid"])
@pytest.mark.parametrize("mixing", ["concat", "sum"])
def test_inference_mixing_matches_equations_4_and_11(sites, tiny_cnn_settings, tmp_path, weighting, mixing):
    settings = tiny_cnn_settings | {"model.weighting": weighting, "model.mixing": mixing}
    encoder = reidmix.load(
        reidmix.train(sites[:3], tmp_path, method="ramoe", settings=settings, steps=2), precision="fp32"
    )
    model, dataset = encoder.model.network, read_dataset(sites[3])
    pooled = model.backbone(
        load_batch([read_image(sample.path) for sample in dataset.test_samples], encoder.size) / 255
    )
    voter, experts = model.voter, model.experts
    query = F.batch_norm(voter.project(pooled).relu(), voter.running_mean, voter.running_var, voter.scale, voter.shift)
    relevance = (F.normalize(query) @ voter.prototypes.T).mean(0)
    weights = relevance.softmax(0) if weighting == "softmax" else relevance.sigmoid()
    layers = zip(experts.embed.weight.chunk(3), experts.running_mean, experts.running_var, experts.scale, strict=True)
    features = [F.normalize(F.batch_norm(pooled @ weight.T, *norm)) for weight, *norm in layers]
    weighted_features = [weight * feature for weight, feature in zip(weights, features, strict=True)]
    expected = F.normalize(torch.cat(weighted_features, 1) if mixing == "concat" else sum(weighted_features)).detach()
    np.testing.assert_allclose(
        Target.from_encoder(dataset, encoder).embed_trial(dataset.trials[0])[1].embeddings, expected, atol=1e-5
    )


def test_load_time_settings_select_expert_or_ensemble(ramoe_run, sites):
    def embed(**changes):
        return reidmix.load(ramoe_run, settings={"model": changes}, precision="fp32").embed(
            expand_image_paths(sites[3:])
        )

    expert_embeddings = [embed(expert=name) for name in ("car-park", "mall", "street")]
    np.testing.assert_allclose(embed(voting=False), np.hstack(expert_embeddings) / 3**0.5, atol=1e-6)
    # the weights are uniform until `adapt` stores a relevance
    np.testing.assert_allclose(embed(), embed(voting=False))
    with pytest.raises(InputError, match="did you mean mall"):
        embed(expert="mal")
    with pytest.raises(InputError, match=r"model\.mixing cannot be set"):
        embed(mixing="sum")


def test_gem_pooling_matches_generalized_mean_and_trains_exponent(sites, tiny_cnn_settings, tmp_path):
    settings = tiny_cnn_settings | {"model.pooling": "gem"}
    model = reidmix.train(sites[:3], tmp_path, method="ramoe", settings=settings, steps=3)
    backbone, pixels = reidmix.load(model, precision="fp32").model.network.backbone, torch.rand(2, 3, 64, 32)
    exponent = backbone.pooling.exponent.item()
    assert exponent != 3
    feature_maps = backbone.net.forward_features((pixels - backbone.mean) / backbone.deviation)
    expected = F.lp_pool2d(feature_maps, exponent, feature_maps.shape[2:]).flatten(1) / feature_maps[0, 0].numel() ** (
        1 / exponent
    )
    torch.testing.assert_close(backbone.copy_for_inference()(pixels), expected, atol=1e-4, rtol=1e-4)


def test_instance_norm_follows_first_stages_after_reload(sites, tiny_cnn_settings, tmp_path):
    settings = tiny_cnn_settings | {"model.instance_norm": 2}
    model = reidmix.train(sites[:3], tmp_path / "run", method="baseline", settings=settings, steps=1)
    net = reidmix.load(model).model.network.backbone.net
    names = [name for name, layer in net.named_modules() if isinstance(layer, nn.InstanceNorm2d)]
    assert names == ["layer1.1", "layer2.1"]
    with pytest.raises(InputError, match="instance_norm = 4: this backbone allows at most 3"):
        reidmix.train(sites[:3], tmp_path / "other", method="baseline", settings=settings | {"model.instance_norm": 4})


def test_relevance_uses_configured_target_images_and_scores_report_it(ramoe_run, sites, tmp_path):
    for split, camera in (("query", "cam1"), ("gallery", "cam2")):
        for person in sites[3].iterdir():
            shutil.copytree(person / camera, tmp_path / split / person.name / camera)
    dataset, relevance_by_setting = read_dataset(tmp_path), {}
    for images in ("gallery", "all"):
        target = Target.from_encoder(dataset, reidmix.load(ramoe_run, settings={"model.relevance": images}))
        relevance_by_setting[images] = target.compute_relevance(dataset.trials[0])
        assert target.compute_scores().uses_target_images
        assert f"weighed on {'all the' if images == 'all' else 'the'} target's" in target.compute_scores().rule
    torch.testing.assert_close(relevance_by_setting["gallery"], target.output.relevance[16:].mean(0))
    torch.testing.assert_close(relevance_by_setting["all"], target.output.relevance.mean(0))
    ensemble = reidmix.load(ramoe_run, settings={"model.voting": False})
    assert not reidmix.evaluate(tmp_path, ensemble).targets[0].uses_target_images


def test_adapt_stores_relevance_in_new_file(ramoe_run, run, sites, tmp_path):
    weights = reidmix.adapt(sites[3], tmp_path / "site.safetensors", ramoe_run)
    adapted, paths = reidmix.load(tmp_path / "site.safetensors"), expand_image_paths(sites[3:])
    norms = np.linalg.norm(adapted.embed(paths[:1]).reshape(3, -1), axis=1)
    np.testing.assert_allclose(norms / norms.sum(), list(weights.values()), atol=1e-5)
    assert len(set(weights.values())) == 3
    stored, online = (reidmix.evaluate(sites[3], model).targets[0] for model in (adapted, ramoe_run))
    assert stored.map == pytest.approx(online.map)
    assert "stored by adapt" in stored.rule
    with pytest.raises(InputError, match="nothing to adapt"):
        reidmix.adapt(sites[3], tmp_path / "other.safetensors", run)


def test_embedding_is_independent_of_batch(ramoe_run, sites):
    encoder, paths = reidmix.load(ramoe_run, precision="fp32"), expand_image_paths(sites[3:])[:7]
    np.testing.assert_allclose(encoder.embed(paths[::-1], batch_size=1)[::-1], encoder.embed(paths), atol=1e-5)
