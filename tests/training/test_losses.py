import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reidmix.training import losses

PAIR_LABELS = torch.tensor([0, 0, 1, 1])


def create_1d_features(*positions):
    return torch.tensor(positions, dtype=torch.float32)[:, None]


def test_triplet_loss_matches_manual_calculation():
    # d⁺ = 2, 2, 4, 4 and d⁻ = 3, 1, 1, 5
    assert losses.compute_triplet_loss(create_1d_features(0, 2, 3, 7), PAIR_LABELS, 0.3).item() == pytest.approx(
        (0 + 1.3 + 3.3 + 0) / 4
    )


def test_triplet_gradient_is_finite_for_identical_features():
    features = torch.ones(4, 3, requires_grad=True)
    losses.compute_triplet_loss(features, PAIR_LABELS, 0.3).backward()
    assert features.grad.isfinite().all()


@given(seed=st.integers(0, 10**6), identity_count=st.integers(2, 12), images_per_identity=st.integers(2, 4))
def test_hardest_distances_match_brute_force(seed, identity_count, images_per_identity):
    features = 50 + torch.randn(identity_count * images_per_identity, 6, generator=torch.Generator().manual_seed(seed))
    labels = torch.arange(identity_count).repeat(images_per_identity)
    for row, label, positive, negative in zip(
        features, labels, *losses.compute_hardest_distances(features, labels), strict=True
    ):
        distances = (features - row).norm(dim=1)
        assert positive.item() == pytest.approx(distances[labels == label].max().item(), abs=1e-4)
        assert negative.item() == pytest.approx(distances[labels != label].min().item(), abs=1e-4)


def test_consistency_loss_penalises_mixture_less_separated_than_expert():
    expert = create_1d_features(0, 1, 4, 5)  # Γ⁺ = 1 and Γ⁻ = 4, 3, 3, 4
    assert losses.compute_consistency_loss(create_1d_features(0, 0.5, 9, 9.5), expert, PAIR_LABELS, 0.1) == 0
    # Γ⁺ = 2 and Γ⁻ = 3, 1, 1, 3
    assert losses.compute_consistency_loss(
        create_1d_features(0, 2, 3, 5), expert, PAIR_LABELS, 0.1
    ).item() == pytest.approx(1.1 + 1.6)


def test_half_mse_averages_over_dimensions():
    assert losses.compute_half_mse(torch.tensor([[1.0, 3.0]]), torch.zeros(1, 2)) == 2.5


def test_id_loss_applies_label_smoothing_to_raw_inner_products():
    loss = losses.compute_id_loss(create_1d_features(math.log(3)), create_1d_features(1, 0), torch.tensor([0]), 0.1)
    assert loss.item() == pytest.approx(-0.95 * math.log(3 / 4) - 0.05 * math.log(1 / 4))


def test_image_text_losses_match_equations_1_and_2():
    torch.manual_seed(0)
    labels = torch.tensor([0, 1, 0, 2, 0])
    images, texts = torch.randn(5, 4), torch.randn(3, 4)[labels]
    exp_logits = (images @ texts.T).exp()
    to_text = [-math.log(exp_logits[i, i] / exp_logits[i].sum()) for i in range(5)]
    to_image = [-(exp_logits[labels == labels[i], i] / exp_logits[:, i].sum()).log().mean().item() for i in range(5)]
    actual = [loss.item() for loss in losses.compute_image_text_losses(images, texts, labels)]
    assert actual == pytest.approx([sum(to_text) / 5, sum(to_image) / 5], rel=1e-5)


def test_center_loss_is_mean_squared_distance():
    assert (
        losses.compute_center_loss(torch.tensor([[3.0, 4], [1, 1]]), torch.tensor([[0.0, 0], [1, 2]])) == (25 + 1) / 2
    )


def test_decorrelation_loss_is_norm_of_elementwise_product():
    # The second row of `other_features` is orthogonal to `own_features`.
    own_features = torch.tensor([[0.6, 0.8]])
    other_features = torch.tensor([[[1.0, 0], [0.8, -0.6]]])
    assert losses.compute_decorrelation_loss(own_features, other_features).item() == pytest.approx(
        (0.6 + math.hypot(0.48, 0.48)) / 2
    )


def test_relation_alignment_matches_expert_softmax_triplet():
    def compute_softmax_triplet(positive, negative):
        return math.exp(positive) / (math.exp(positive) + math.exp(negative))

    mixed, expert = create_1d_features(0, 2, 3, 5).requires_grad_(), create_1d_features(0, 1, 4, 5).requires_grad_()
    pairs = [
        (compute_softmax_triplet(2, 3), compute_softmax_triplet(1, 4)),
        (compute_softmax_triplet(2, 1), compute_softmax_triplet(1, 3)),
    ]
    loss = losses.compute_relation_alignment_loss(mixed, expert, PAIR_LABELS)
    assert loss.item() == pytest.approx(
        sum(-target * math.log(prediction) - (1 - target) * math.log(1 - prediction) for prediction, target in pairs)
        / 2
    )
    loss.backward()
    assert expert.grad is None
