"""Linear probes: for each attribute of clothing, a logistic regression on the embedding."""

import base64
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from reidmix.matching.grading import sigmoid
from reidmix.matching.similarity import FloatArray
from reidmix.settings import Settings

L2_PENALTY = 0.3  # for unit embeddings, relative to the summed loss
MIN_EXAMPLES_PER_CLASS = 20  # positive and negative, for each attribute
_TRANSFER_RIDGE_PENALTY = 0.03  # on the weight change in transfer_to_model


class Probes(Settings):
    names: list[str]
    packed: str  # base64 of float16 (names, dim + 1): each probe's weights, then its bias
    fitted_on: list[str]

    @classmethod
    def from_matrix(cls, names: Sequence[str], matrix: NDArray[Any], fitted_on: Sequence[str]) -> Self:
        packed = base64.b64encode(matrix.astype("<f2").tobytes()).decode()
        return cls(names=list(names), packed=packed, fitted_on=list(fitted_on))

    @cached_property
    def matrix(self) -> FloatArray:
        return np.frombuffer(base64.b64decode(self.packed), "<f2").reshape(len(self.names), -1).astype(np.float32)

    def compute_logits(self, vectors: FloatArray) -> FloatArray:
        """Return logits of shape (rows, names). `vectors` must be L2-normalised and not calibrated."""
        return vectors @ self.matrix[:, :-1].T + self.matrix[:, -1]

    def transfer_to_model(self, old_embeddings: FloatArray, new_embeddings: FloatArray) -> Self:
        """Return probes for a new model, from both models' embeddings of the same unlabelled images.

        Ridge regression finds the smallest weight change that reproduces the old logits.
        """
        inputs = _append_bias_column(new_embeddings).astype(np.float64)
        residuals = self.compute_logits(old_embeddings) - self.compute_logits(new_embeddings)
        weight_delta = (
            np.linalg.solve(inputs @ inputs.T + _TRANSFER_RIDGE_PENALTY * np.eye(len(inputs)), residuals).T @ inputs
        )
        return self.from_matrix(self.names, self.matrix + weight_delta, self.fitted_on)


def fit_probe_weights(vectors: FloatArray, labels: FloatArray) -> FloatArray:
    """Fit one logistic regression per column of `labels` (rows, probes), whose values are 1, 0, or NaN for unknown."""
    from scipy.optimize import minimize  # slow to import

    inputs, is_labelled, targets = _append_bias_column(vectors), ~np.isnan(labels), np.nan_to_num(labels)
    shape = (labels.shape[1], inputs.shape[1])
    penalties = np.append(np.full(vectors.shape[1], L2_PENALTY), 0)

    def compute_loss_and_gradient(flat_weights: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        matrix = flat_weights.reshape(shape)
        logits = inputs @ matrix.T.astype(np.float32)
        loss = (is_labelled * (np.logaddexp(0, logits) - targets * logits)).sum(dtype=np.float64)
        gradient = (is_labelled * (sigmoid(logits) - targets)).astype(np.float32).T @ inputs
        return loss + (penalties * matrix**2).sum() / 2, (gradient + penalties * matrix).ravel()

    result = minimize(
        compute_loss_and_gradient, np.zeros(math.prod(shape)), jac=True, method="L-BFGS-B", options={"maxiter": 300}
    )
    return result.x.reshape(shape).astype(np.float32)


def _append_bias_column(vectors: FloatArray) -> FloatArray:
    return np.pad(vectors, ((0, 0), (0, 1)), constant_values=1)
