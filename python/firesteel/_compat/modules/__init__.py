"""The insides of `nn.Module`."""
