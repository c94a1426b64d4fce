"""What FSDP would get wrong in silence, and shows only while the model runs."""

from trainkit.findings import Code, Finding

_NO_BLOCK = "Raise fsdp.min_params, so that it is no block."

BLOCKS_DIFFER = Code(
    "blocks-differ",
    severity="error",
    stage="verify_step",
    means="with `parallel=fsdp`, the ranks do not call the same blocks in the same order. FSDP would hang, or compute "
    "with a mixture of two blocks' weights. Layer drop, experts that are sharded one by one, and a callback that "
    "gathers a weight on one rank all do that.",
    measured="preflight compares the blocks that two batches of one step call. In training, a rank asks the others "
    "before it calls a block, in the first steps and wherever it leaves the order that they have agreed on. They "
    "answer with another block, or not within a fifth of `stall_after`. The step ends before its update.",
    fix="set `fsdp.wrap` to a class that every rank calls, and that holds the part that is chosen or skipped. In a "
    "callback, use the model on every rank, or inside `run.with_whole_model`.",
    limits="all ranks may be about to do something new, and one may only be slow. Raise `stall_after` then.",
    about_learning=False,
)

CANNOT_SHARD = Code(
    "cannot-shard",
    severity="error",
    stage="failure",
    means="with `parallel=fsdp`, the program does something to its weights that would be lost.",
    measured="in the first steps, a weight that was gathered for a pass differs from its shards afterwards. Or a "
    "callback hooks or replaces a sharded parameter, `functional_call` replaces a block's, a compiled step uses a "
    "block's weights outside it, or a rank that works alone reads a sharded tensor that is not the model's.",
    fix="change weights in place, in a callback, and keep what a forward pass updates in a buffer. Or use DDP.",
    limits="a pass that first writes to a weight after the first steps is missed.",
    about_learning=False,
)


class ShardingError(RuntimeError):
    """Running the step again on one rank would not show its cause, so it brings its own finding."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(f"{finding.message} {finding.help}")
        self.finding = finding


def blocks_differ(message: str, where: list[str]) -> Finding:
    return BLOCKS_DIFFER.finding(
        f"{message} Under FSDP every rank must call the same blocks, in the same order.",
        where,
        help="Set fsdp.wrap to a class that every rank calls, and that holds the part that is chosen or skipped. If "
        "there is none, raise fsdp.min_params, so that the part is no block.",
    )


def on_some_ranks(what: str) -> ShardingError:
    message = f"Between steps, {what}, and another rank does not. Each holds only a part of the weights."
    hint = "Do it on every rank, or on the first inside run.with_whole_model."
    return ShardingError(BLOCKS_DIFFER.finding(message, help=hint))


def not_lent() -> ShardingError:
    message = "A sharded tensor is read by a rank that works alone, inside with_whole_model or on_failure."
    hint = "with_whole_model gives only the model's own weights. Call .full_tensor() on any other first, on every rank."
    return ShardingError(CANNOT_SHARD.finding(message, help=hint))


def written_in_pass(name: str) -> ShardingError:
    message = f"The forward pass writes to {name}. Under FSDP it has only a copy, so the change would be lost."
    hint = "Make the change in a callback's on_step, or keep that tensor in a buffer."
    return ShardingError(CANNOT_SHARD.finding(message, [name], help=hint))


def replaced(name: str) -> ShardingError:
    message = f"{name} was replaced or removed after the model was sharded, and FSDP would go on with the old one."
    return ShardingError(CANNOT_SHARD.finding(message, [name], help="Change its values in place, with copy_."))


def hooked(name: str) -> ShardingError:
    message = f"A callback has put a hook on {name}, which FSDP would never call."
    return ShardingError(CANNOT_SHARD.finding(message, [name], help="Do its work in before_update."))


def stood_in_for(name: str) -> ShardingError:
    message = f"A block is called with another tensor in place of {name}, as by functional_call. FSDP would ignore it."
    return ShardingError(CANNOT_SHARD.finding(message, [name], help=f"{_NO_BLOCK} Or use DDP."))


def used_outside() -> ShardingError:
    message = "The step uses a block's weights outside that block, which a compiled step cannot."
    return ShardingError(CANNOT_SHARD.finding(message, help=f"{_NO_BLOCK} Or do without compile."))
