"""A trained network as a function of one time step, behind `model.step` and ONNX export."""
