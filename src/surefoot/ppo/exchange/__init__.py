"""Policies to and from other tools: out to ONNX, in from Stable-Baselines3."""
