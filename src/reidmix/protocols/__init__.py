"""The papers' evaluation protocols and ablation tables."""
