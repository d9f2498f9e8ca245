"""Files -> text -> tokens -> cache -> batches."""
