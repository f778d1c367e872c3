"""TensorRT: stored plans, and engines built from ONNX models and SavedModels."""
