"""Code generated from the .proto files in this folder. Run `make proto` after changing them."""
