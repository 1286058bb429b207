"""PyTorch and ONNX Runtime at the work that gcnn describes. gcnn carries these files, and starts `worker` itself."""
