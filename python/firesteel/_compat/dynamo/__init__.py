"""Dynamo: its traces, guards and frames, and the nodes that it writes."""
