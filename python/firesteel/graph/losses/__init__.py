"""Rewrites that keep a loss's logits, and whatever else is as large, out of memory.

A *head* is the matmul that gives logits: a row for each token and a column for each class. Its
*reach* is all that follows from it row by row, the gradients included.

`rows.py`, `rules.py` and `reach.py` find a reach. `training.py` decides on the joint graph which
half computes it, `chunks.py` and `body.py` turn it into a loop over chunks of rows, and
`log_probabilities.py` serves the logits that stay whole.
"""
