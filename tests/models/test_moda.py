"""The fused model against a reference loop over the paper's equations, on open_clip's layers."""

import copy

import pytest
import torch
from torch.nn import functional as F

from reidmix.models.backbones.clip import ClipCheckpoint
from reidmix.models.configs import ModaConfig
from reidmix.models.moda import Moda

PROTOTYPES_PER_SOURCE = 5  # prototypes for each source


def build_random_moda(clip_directory, source_count=3, **changes):
    torch.manual_seed(1)
    config = ModaConfig(bottleneck=6, voting_width=10, voting_start=3, **changes)
    model = Moda(config, ClipCheckpoint(str(clip_directory)).build_image_tower(), source_count)
    prototypes = torch.randn(source_count, PROTOTYPES_PER_SOURCE, 24)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(0, 0.2)
        if model.voter:
            model.voter.prototypes.copy_(prototypes.mean(1))
    return model, prototypes


def compute_reference_features(clip, model, prototypes, pixels, experts, use_global_adapter):
    def adapt(adapter, block, a):
        hidden = F.gelu(a @ adapter.down[block].T + adapter.down_bias[block])
        return a + hidden @ adapter.up[block].T + adapter.up_bias[block]

    visual = copy.deepcopy(clip.visual).requires_grad_(False)
    z = visual.conv1(2 * pixels - 1).flatten(2).mT
    z = visual.ln_pre(torch.cat([visual.class_embedding.expand(len(z), 1, -1), z], 1) + visual.positional_embedding)
    for index, block in enumerate(visual.transformer.resblocks):
        a = block.attention(block.ln_1(z))
        relevance = torch.zeros(len(z), len(experts))
        if model.voter and len(experts) > 1 and index + 1 >= model.config.voting_start:
            query = model.voter.query(a[:, 0])
            relevance = torch.stack([(query @ prototypes[k].T).mean(1) for k in experts], 1)  # Eq. 8
        votes = relevance.softmax(1)
        h = sum(votes[:, i, None, None] * adapt(model.experts[k], index, a) for i, k in enumerate(experts))  # Eq. 9
        if use_global_adapter:
            h = 0.5 * h + 0.5 * adapt(model.shared, index, a) if experts else adapt(model.shared, index, a)
        z = z + h  # Eq. 10
        z = z + block.mlp(block.ln_2(z))
    token = visual.ln_post(z[:, 0])
    return torch.cat([token, token @ visual.proj], 1)


ROUTES = {
    "expert": (lambda model: model.build_expert_route(1), [1], False),
    "global": (lambda model: model.build_global_route(), [], True),
    "episode": (lambda model: model.build_mixed_route(1, train_adapters=True), [0, 2], True),
    "test time": (lambda model: model.build_mixed_route(train_adapters=True), [0, 1, 2], True),
}


@pytest.mark.parametrize("name", ROUTES)
def test_route_matches_reference_outputs_and_gradients(tiny_clip, name):
    route, experts, use_global_adapter = ROUTES[name]
    (model, prototypes), pixels = build_random_moda(tiny_clip[0]), torch.rand(4, 3, 64, 64)
    actual = torch.cat(model(model.tower.run_stem(pixels), route(model)), 1)
    expected = compute_reference_features(tiny_clip[1], model, prototypes, pixels, experts, use_global_adapter)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    parameters = list(model.parameters())
    gradients = [
        torch.autograd.grad(features.sin().sum(), parameters, allow_unused=True) for features in (actual, expected)
    ]
    # an unused adapter's gradient must be None in both
    torch.testing.assert_close(*gradients, atol=5e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("changes", "routes"),
    [
        ({}, [([0, 1, 2], True)]),
        ({"voting": False}, [([0, 1, 2], True)]),
        ({"global_adapter": False}, [([0, 1, 2], False)]),
        ({"experts": False}, [([], True)]),
        ({"mixing": "concat"}, [([], True), ([0, 1, 2], False)]),
        ({"source_count": 2}, [([0, 1], True)]),
        ({"source_count": 1}, [([], True)]),
    ],
)
def test_variant_embedding_matches_reference(tiny_clip, changes, routes):
    (model, prototypes), pixels = build_random_moda(tiny_clip[0], **changes), torch.rand(2, 3, 64, 64)
    assert (model.voter is not None) == (changes.keys() <= {"global_adapter", "mixing"})
    expected = [
        F.normalize(compute_reference_features(tiny_clip[1], model, prototypes, pixels, *route)) for route in routes
    ]
    embeddings = model.build_embed_fn()(pixels)
    torch.testing.assert_close(embeddings, F.normalize(torch.cat(expected, 1)), atol=1e-5, rtol=1e-4)
    assert embeddings.shape[1] == model.dim


@pytest.mark.parametrize("mixing", ["block", "concat"])
def test_single_expert_embeds_without_global_adapter(tiny_clip, mixing):
    (trained, prototypes), pixels = build_random_moda(tiny_clip[0], mixing=mixing), torch.rand(2, 3, 64, 64)
    model = Moda(trained.config, trained.tower, 3, expert_index=1)
    model.load_state_dict(trained.state_dict())
    expected = F.normalize(compute_reference_features(tiny_clip[1], model, prototypes, pixels, [1], False))
    torch.testing.assert_close(model.build_embed_fn()(pixels), expected, atol=1e-5, rtol=1e-4)
    assert model.dim == expected.shape[1]


def test_mixed_route_trains_only_voting_network(tiny_clip):
    model, _ = build_random_moda(tiny_clip[0])
    model(model.tower.run_stem(torch.rand(2, 3, 64, 32)), model.build_mixed_route(0)).projected.sum().backward()
    assert {name.split(".")[0] for name, p in model.named_parameters() if p.grad is not None} == {"voter"}
