"""The implementations of Backend: the native engine, and TensorRT-LLM."""
