"""A node whose requests TensorRT-LLM runs. It has met only a stand-in for the library, never a GPU.

`library` makes every call into TensorRT-LLM, and `host` puts the node together.
"""
