"""Results with their first and second derivatives, each for seeded random gradients."""

import torch


def derivatives(results, inputs, seed):
    random = torch.Generator().manual_seed(seed)

    def gradients_of_sum(values):
        seeds = [(torch.rand(value.shape, generator=random) + 0.5).to(value) for value in values]
        return torch.autograd.grad(values, inputs, seeds, create_graph=True)

    first = gradients_of_sum(results)
    return [*results, *first, *gradients_of_sum(first)]
