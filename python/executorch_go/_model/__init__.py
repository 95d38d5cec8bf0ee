"""A program as a torch.nn.Module."""
