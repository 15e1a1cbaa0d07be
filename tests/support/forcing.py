"""Makes whole calls use a chosen CUDA rule."""

import contextlib

from graph_ops.errors import ArgumentError
from graph_ops.runtime import cache, kernels

FILTER_RULES = ("strips", "stencil_tiles", "histograms", "moments", "shared_windows")


def force_cuda_rule(patch, rules, candidate=0):
    """Each CUDA kernel gets the first of the rules that applies, if any. Returns a list that collects those."""
    taken, usual = [], kernels.kernel_for

    def kernel_for(spec, target):
        kind = kernels.KERNEL_TYPES[target.name]
        for rule in rules if target.name != "cpu" else ():
            with contextlib.suppress(ArgumentError):
                key = cache.key_of(kind.key(spec, target.variant), rule, candidate)
                entry = cache.get_or_build(key, lambda rule=rule: kind.build(spec, target.variant, rule, candidate))
                taken.append(rule)
                return kind(entry)
        return usual(spec, target)

    patch.setattr(kernels, "kernel_for", kernel_for)
    return taken
