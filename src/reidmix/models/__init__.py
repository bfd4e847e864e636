"""Networks, the model file format and the public encoder."""
