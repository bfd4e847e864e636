"""Loss functions. Equation numbers refer to the MoDA paper unless stated otherwise."""

import torch
from torch import Tensor
from torch.nn import functional as F


def compute_hardest_distances(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's Euclidean distances to its farthest positive and to its nearest negative."""
    with torch.no_grad():
        centred = features - features.mean(0)
        distances, is_same_label = torch.cdist(centred, centred), labels[:, None] == labels
        positive = distances.masked_fill(~is_same_label, -1).argmax(1)
        negative = distances.masked_fill(is_same_label, torch.inf).argmin(1)
    return _compute_distances(features, positive), _compute_distances(features, negative)


def _compute_distances(features: Tensor, indices: Tensor) -> Tensor:
    """Return exact distances to the rows `indices`, clamped so that first and second derivatives are finite at 0."""
    # index_select, unlike indexing, accumulates its gradient in a deterministic order on a CPU.
    return (features - features.index_select(0, indices)).square().sum(1).clamp(min=1e-12).sqrt()


def compute_triplet_loss(features: Tensor, labels: Tensor, margin: float) -> Tensor:
    """Return the batch-hard triplet loss (Eq. 5): mean [d⁺ − d⁻ + margin]₊."""
    positive, negative = compute_hardest_distances(features, labels)
    return F.relu(positive - negative + margin).mean()


def compute_image_text_losses(images: Tensor, texts: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the image-to-text and text-to-image contrastive losses (Eq. 1 and 2), on raw inner products.

    Row i of `texts` belongs to the identity of row i of `images`.
    """
    logits, is_same_label = images @ texts.T, (labels[:, None] == labels).to(images.dtype)
    targets = is_same_label / is_same_label.sum(1, keepdim=True)
    return F.cross_entropy(logits, targets), F.cross_entropy(logits.T, targets)


def compute_supcon_loss(features: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Return the supervised contrastive loss (Khosla et al., 2020) of L2-normalised `features`.

    It is the mean over positive pairs of −log softmax(cosine / `temperature`).
    """
    is_diagonal = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    log_probs = (features @ features.T / temperature).masked_fill(is_diagonal, -torch.inf).log_softmax(1)
    is_positive = (labels[:, None] == labels) & ~is_diagonal
    return -(log_probs.where(is_positive, 0).sum(1) / is_positive.sum(1)).mean()


def compute_cosine_loss(embeddings: Tensor, targets: Tensor) -> Tensor:
    """Return the mean of 1 − cosine similarity, for L2-normalised `embeddings` and `targets`."""
    return 1 - (embeddings * targets).sum(1).mean()


def compute_id_loss(features: Tensor, class_vectors: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """Return the ID loss (Eq. 4): cross-entropy with label smoothing, on inner products with `class_vectors`."""
    return F.cross_entropy(features @ class_vectors.T, labels, label_smoothing=smoothing)


def compute_consistency_loss(mixed: Tensor, expert: Tensor, labels: Tensor, margin: float) -> Tensor:
    """Return Eq. 11, with META's sign: mean [m + Γ⁺mixed − Γ⁺expert]₊ + mean [m + Γ⁻expert − Γ⁻mixed]₊."""
    positive, negative = compute_hardest_distances(mixed, labels)
    expert_positive, expert_negative = compute_hardest_distances(expert, labels)
    return (F.relu(margin + positive - expert_positive) + F.relu(margin + expert_negative - negative)).mean()


def compute_half_mse(mixed: Tensor, expert: Tensor) -> Tensor:
    """Return Eq. 12, as a mean over dimensions."""
    return F.mse_loss(mixed, expert) / 2


def compute_center_loss(features: Tensor, centres: Tensor) -> Tensor:
    """Return the center loss (Wen et al., 2016): mean ‖x − c‖², with `centres` broadcast to `features`."""
    return (features - centres).square().sum(-1).mean()


def compute_decorrelation_loss(own_features: Tensor, other_features: Tensor) -> Tensor:
    """Return RaMoE's Eq. 2: mean ‖own ⊙ other‖, for unit `own_features` (B, D) and `other_features` (B, K − 1, D)."""
    return (own_features[:, None] * other_features).norm(dim=2).mean()


def compute_relation_alignment_loss(mixed: Tensor, expert: Tensor, labels: Tensor) -> Tensor:
    """Return RaMoE's Eq. 6 and 7: cross-entropy of R(mixed) against R(expert), with R = σ(d⁺ − d⁻) on unit vectors."""
    logits, targets = (torch.sub(*compute_hardest_distances(features, labels)) for features in (mixed, expert.detach()))
    return F.binary_cross_entropy_with_logits(logits, targets.sigmoid())
