"""Makes whole calls use a chosen rule."""

import contextlib

from graph_ops.errors import ArgumentError
from graph_ops.runtime import cache, kernels

FILTER_RULES = ("strips", "stencil_tiles", "histograms", "moments", "shared_windows")


def force_rule(patch, rules, candidate=0, on_cpu=False):
    """Each CUDA kernel, or with `on_cpu` each kernel, gets the first rule that applies. Returns a list of those."""
    taken, usual = [], kernels.kernel_for

    def kernel_for(spec, target):
        kind = kernels.KERNEL_TYPES[target.name]
        for rule in rules if on_cpu or target.name != "cpu" else ():
            with contextlib.suppress(ArgumentError):
                key = cache.key_of(kind.key(spec, target.variant), rule, candidate)
                entry = cache.get_or_build(
                    key, lambda rule=rule: kind.build(spec, target.variant, rule, *[candidate] * bool(candidate))
                )
                taken.append(rule)
                return kind(entry)
        return usual(spec, target)

    patch.setattr(kernels, "kernel_for", kernel_for)
    return taken
