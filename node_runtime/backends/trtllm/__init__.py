"""The TensorRT-LLM backend. It has been run only against a stand-in for the library, never on a GPU.

`backend` implements the Backend interface, and `library` makes every call into TensorRT-LLM.
"""
