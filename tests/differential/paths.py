"""Forces a call down each of the paths that the runtime would otherwise choose by its size and by earlier calls.

Each function patches the runtime, and returns a list that is not empty once the call has really taken that path.
"""

import random

from forcing import FILTER_RULES, force_rule

from graph_ops.compiler import background
from graph_ops.definitions.specs import has_short_rows
from graph_ops.frontends.arrays import arguments
from graph_ops.runtime import execution, kernels, pieces, plan, prepared


def as_if_large(patch):
    for module in (arguments, pieces, plan, prepared):
        patch.setattr(module, "SMALL_BYTES", 0)
    patch.setattr(pieces, "_HOST_PIECE_BYTES", 1 << 11)


def _noting(patch, owner, name, condition=lambda *arguments: True):
    taken, original = [], getattr(owner, name)

    def noted(*arguments):
        taken.extend([name] * bool(condition(*arguments)))
        return original(*arguments)

    patch.setattr(owner, name, noted)
    return taken


def fixed_size(patch, seed):
    patch.setattr(kernels, "_is_compiled_in", lambda *_: True)
    patch.setattr(kernels, "_is_built_at_once", lambda *_: True)
    return _noting(patch, kernels.SizedKernel, "next_call", lambda kernel: not kernel.current[1])


def run_time_size(patch, seed):
    patch.setattr(kernels, "_is_compiled_in", lambda *_: False)
    patch.setattr(kernels, "_is_built_at_once", lambda spec, *rest: has_short_rows(spec) and rest[-1].name == "cpu")
    patch.setattr(kernels, "CALLS_BEFORE_SPECIALISING", 0)
    return _noting(patch, kernels.SizedKernel, "next_call", lambda kernel: kernel.current[1])


def specialised(patch, seed):
    run_time_size(patch, seed)
    patch.setattr(kernels, "CALLS_BEFORE_SPECIALISING", 1)
    patch.setattr(background, "submit", lambda job: job())
    return _noting(patch, kernels.SizedKernel, "_specialise")


def in_pieces(patch, seed):
    """Each dimension that can be cut is cut, or not, by chance."""
    draw = random.Random(seed)

    def extents(run):
        return [-(-out // draw.choice((1, 2, 3))) if run._can_cut(n) else out for n, out in enumerate(run.outs)]

    def execute(plan, memory, inputs, out=None):
        outputs = out or [*map(memory.allocate, plan.results)]
        execution._complete(plan, memory, inputs, outputs, execution.RunStatus.WORKSPACE_TOO_LARGE)
        return outputs

    (run_time_size if seed % 2 else fixed_size)(patch, seed)
    patch.setattr(prepared, "execute", execute)
    patch.setattr(pieces._Run, "_extents", extents)
    patch.setattr(pieces._Run, "in_place", lambda run: False)
    return _noting(patch, pieces._Run, "in_pieces")


def full_range(patch, seed):
    """The test gives this path data at the ends of its type's range."""
    (run_time_size if seed % 2 else fixed_size)(patch, seed)
    return _noting(patch, execution, "repairs_of")


def simulator(patch, seed):
    (fixed_size, fixed_size, run_time_size, in_pieces)[seed % 4](patch, seed)
    return _noting(patch, plan.Plan, "run_on_host_memory")


def forced_rule(patch, seed):
    """Small arrays seldom get the CUDA rules for large windows, so the first of those that applies is forced."""
    draw = random.Random(seed)
    simulator(patch, seed)
    return force_rule(patch, draw.sample(FILTER_RULES, len(FILTER_RULES)), draw.randrange(4))


def in_a_group(patch, seed):
    """The test makes the call a link of a chain. The chain is tiled, whether or not the model would gain by that."""
    return force_rule(patch, ["tile_group"], on_cpu=True)


def in_a_cuda_group(patch, seed):
    return in_a_group(patch, seed)


ON_CUDA, FUSED = (simulator, forced_rule, in_a_cuda_group), (in_a_group, in_a_cuda_group)
PATHS = (fixed_size, run_time_size, specialised, in_pieces, full_range, in_a_group, *ON_CUDA)
OF_DATA_DEFINED_WINDOWS = run_time_size, full_range, simulator  # these are never specialised, cut or grouped
