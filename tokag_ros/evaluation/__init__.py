"""Evaluation on labelled datasets (`tokag eval`), and the latency benchmark (`tokag bench`)."""
