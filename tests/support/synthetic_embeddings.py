import numpy as np

from reidmix.matching.similarity import l2_normalize

EMBEDDING_DIM = 48


def make_embeddings(people, cameras, camera_bias=0.6, noise=0.55, seed=0):
    centres, camera_offsets = (
        np.random.default_rng(table_seed).normal(size=(5000, EMBEDDING_DIM)) for table_seed in (100, 101)
    )
    noise_vectors = np.random.default_rng(seed).normal(size=(len(people), EMBEDDING_DIM))
    return l2_normalize((centres[people] + camera_bias * camera_offsets[cameras] + noise * noise_vectors).astype("f4"))
