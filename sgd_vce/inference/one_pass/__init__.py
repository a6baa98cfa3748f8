"""The pass of `fit` over the rows, and what it keeps."""
