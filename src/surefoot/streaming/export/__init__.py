"""Writing a policy for a player: as ONNX, or as a JavaScript module."""
