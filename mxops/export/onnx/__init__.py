"""The parts of the ONNX target. Only `integer_plan` and `integer_weights` work without onnx."""
