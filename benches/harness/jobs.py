"""What the processes that measure the suites' models start with."""

import torch

from firesteel.bench.job import ModelJob

from . import models


def model_job(model: str, mode: str, contender: str) -> ModelJob:
    training = mode == "training"
    return ModelJob(models.build(model, training), training, contender, "cpu")


def prime_inductor() -> object:
    """Have Inductor check the CPU and precompile its header, on a graph that no model has."""
    return torch.compile(lambda x: x.cosh() * 3)(torch.ones(77))
