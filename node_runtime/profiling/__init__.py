"""Takes TensorBoard traces of a running node."""
