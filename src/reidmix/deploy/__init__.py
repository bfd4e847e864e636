"""Deployment: ONNX and OpenVINO exports, and adapters for third-party trackers."""
