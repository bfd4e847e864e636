"""Pretrained backbones: CLIP and the CNNs of timm."""
