"""`tokag bench`, and the paper's reference procedure for tests and timings."""
