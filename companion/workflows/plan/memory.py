"""The bytes that one rank needs, worked out from the model's shape.

The bytes that the forward pass keeps for the backward pass, for each token.
"""

from bisect import bisect_right

from companion.train.tuned import rows_at_once
from companion.workflows.plan.job import Job
from companion.workflows.plan.shape import NORMS, block_matrices, layer_shapes

# A layer keeps its input only to work out its own gradient. These share one.
SAME_INPUT = ({"q_proj", "k_proj", "v_proj"}, {"o_proj"}, {"gate_proj", "up_proj"}, {"down_proj"})


def activations(job: Job, length: int) -> int:
    blocks = [block_activations(job, length, trained) for trained in job.weights.blocks]
    last_norm = 12 * job.config.dim
    if job.recipe.activation_checkpointing or not blocks:  # each block's input, and one in full
        one = max(blocks, default=block_activations(job, length, frozenset()))
        return 4 * job.config.dim * len(blocks) + one + last_norm
    return sum(blocks) + last_norm


def block_activations(job: Job, length: int, trained: frozenset[str]) -> int:
    """`trained` names the block's layers that are trained, or have an adapter."""
    config, width = job.config, number_width(job)
    size = _attention(job, length) + 2 * width * config.dim * bool(config.dropout)
    return size + _norms_and_layers(job, trained)


def _norms_and_layers(job: Job, trained: frozenset[str]) -> int:
    config, lora, width = job.config, job.recipe.lora, number_width(job)
    autocast = width == 2 and job.backend not in ("fsdp", "deepspeed")
    # Each norm keeps its input in float32 and, if its gain is trained, a unit vector.
    unit = 4 if autocast else width
    size = config.dim * (2 * 4 + unit * len(trained.intersection(NORMS)))
    size += 3 * width * config.hidden_dim

    shapes = layer_shapes(config)
    for layers in SAME_INPUT:
        readers, inputs = len(layers & trained), shapes[min(layers)][0]
        # Autocast makes a 16-bit copy for each reader. So does dropout, with a mask beside it.
        copies = 2 * readers if lora.dropout else readers if autocast else min(1, readers)
        size += width * (copies * inputs + readers * (lora.rank or 0))
    if lora.dropout and autocast:  # a norm's output is in float32, and so is its mask
        size += 2 * config.dim * len(trained - {"o_proj", "down_proj"})
    return size


def _attention(job: Job, length: int) -> int:
    config, width = job.config, number_width(job)
    heads = width * config.n_heads * config.head_dim
    if not _attention_is_fused(job):
        for_each_score = 4 + 2 * (width == 2) + (width + 4) * bool(config.dropout)
        return 3 * heads + config.n_heads * length * for_each_score
    return 4 * heads + width * length * job.recipe.data.packing  # packed rows' mask


def number_width(job: Job) -> int:
    return 4 if job.machine.dtype == "float32" else 2


def _attention_is_fused(job: Job) -> bool:
    machine = job.machine
    if job.config.attention == "plain" or machine.device.type == "mps":
        return False
    if machine.device.type == "cpu":
        return not job.config.dropout
    return machine.gpu is None or machine.gpu.fused_attention


# What the process takes before it holds a tensor, and the share of the short-lived tensors that
# the allocator leaves as gaps. The CPU's pair is fitted to runs on Linux. The others are assumed.
OVERHEAD = {"cpu": (330e6, 0.6), "mps": (500e6, 0.3), "cuda": (800e6, 0.15)}
MARGIN = 0.95  # the share of the memory that a plan may fill


def memory(job: Job, rows: int) -> dict[str, int]:
    """By kind, for a micro-batch of `rows`. The kinds are added as if all peaked at once."""
    inputs, targets = job.corpus.longest(job.recipe.seq_len)
    kinds = _state(job)
    kinds["optimizer"] -= host_memory(job)
    sequences = rows * job.sequences
    kinds["activations"] = sequences * inputs * activations(job, inputs)
    kinds["logits"] = _logits(job, sequences * targets)
    passing = kinds["activations"] + kinds["logits"]
    # Muon's working copies and saving come after the backward pass, and reuse what that has freed.
    # GRPO's replies are written before it.
    apart = max(_muon_workspace(job), sequences * inputs * _cache(job))
    stepping = _buffers(job) + max(0, apart - passing)
    kinds["buffers"] = max(stepping, _saving(job) - passing)
    fixed, gaps = OVERHEAD[job.machine.device.type]
    kinds["overhead"] = fixed + gaps * (passing + kinds["buffers"])
    if job.machine.device.type == "cpu":  # 4-bit matrices are read, and saved, in float32
        kinds["overhead"] += 4 * job.weights.quantized
    whole = {kind: round(size) for kind, size in kinds.items()}
    return whole | {"total": sum(whole.values())}


def largest_micro_batch(job: Job) -> int:
    """The most rows that fit at once, up to a rank's whole share. 0 if not even one does."""
    sizes, room = range(1, job.rows_per_rank + 1), MARGIN * job.machine.memory
    return bisect_right(sizes, room, key=lambda rows: memory(job, rows)["total"])


def host_memory(job: Job) -> int:
    """What offloading moves from a GPU to the machine's own memory, for each rank."""
    moved = job.zero[1] and job.machine.device.type == "cuda"
    return round(_state(job)["optimizer"]) if moved else 0


def moments(job: Job) -> int:
    """The bytes of the optimizer's running averages: AdamW has two for a weight, and Muon one."""
    by_muon = job.weights.trained_matrices * (job.recipe.optimizer == "muon")
    return 4 * (2 * job.weights.trained - by_muon)


def _state(job: Job) -> dict[str, float]:
    """What lasts from step to step. Each ZeRO stage divides one more kind between the ranks."""
    weights, ranks, stage = job.weights, job.machine.world_size, job.zero[0]
    width, optimizer = 4, moments(job)
    if job.backend == "deepspeed":  # it works on weights in `dtype`, and keeps a float32 master
        width = number_width(job)
        optimizer += 4 * weights.trained
    kinds = {
        "weights": weights.held(width) / (ranks if stage >= 3 else 1),
        "gradients": width * weights.trained / (ranks if stage >= 2 else 1),
        "optimizer": optimizer / (ranks if stage >= 1 else 1),
    }
    if job.recipe.needs_reference and not job.recipe.lora.rank:  # each rank has all of it
        kinds["reference"] = (number_width(job) if stage else 4) * weights.count
    return kinds | ({"reward_model": 4 * job.judge} if job.judge else {})


def _logits(job: Job, targets: int) -> int:
    """Three float32 tensors of them, for every target or for one chunk of targets."""
    if job.recipe.objective == "reward":
        return 0
    if job.tuned:
        targets = min(
            targets, rows_at_once(job.config.vocab_size, job.machine.device.type == "cpu")
        )
    return 12 * targets * job.config.vocab_size


def _buffers(job: Job) -> float:
    """Passing copies of weights and gradients."""
    config, weights, width, (stage, offload) = job.config, job.weights, number_width(job), job.zero
    block = block_matrices(config)
    if job.backend in ("single", "ddp"):
        head = config.vocab_size * config.dim * (job.recipe.objective != "reward")
        if weights.quantized:  # one matrix at a time is unpacked, in several passes
            copies = 2 * (head + weights.adapters) * (width == 2) + 12 * _largest_matrix(job)
        else:
            copies = 2 * (config.n_layers * block + head + weights.adapters) * (width == 2)
        # The chunked loss adds up the head's gradient apart from any that is already there.
        copies += 4 * head * (job.tuned and weights.trains_head)
        return copies + 4 * weights.trained * (job.backend == "ddp")  # DDP's buckets

    # Whole, for a while: the tables and one block with their gradients, and the next block.
    tables = weights.count - config.n_layers * block
    gradients = 4 * min(tables + block, weights.trained)
    gathered = width * (tables + 2 * block) + gradients if stage >= 2 else 0
    if job.backend == "fsdp" or offload:
        return gathered
    return gathered + 4 * weights.trained / job.machine.world_size  # its update's gradient


def _largest_matrix(job: Job) -> int:
    return max(inputs * outputs for inputs, outputs in layer_shapes(job.config).values())


def _saving(job: Job) -> float:
    """On the CPU, rank 0 gathers a sharded run to save it, and merges adapters into a copy."""
    if job.machine.device.type != "cpu":
        return 0
    merging = job.recipe.lora.rank and job.recipe.trainer == "companion"
    merged = 4 * job.config.n_layers * block_matrices(job.config) if merging else 0
    if not job.zero[0]:
        return merged
    return merged + 4 * job.weights.count + 2 * moments(job) / job.machine.world_size


def _cache(job: Job) -> int:
    """For each token of a reply being written: its keys and values, and a copy as rows end."""
    config, writes = job.config, job.recipe.objective == "grpo"
    return 4 * number_width(job) * config.n_layers * config.n_kv_heads * config.head_dim * writes


def _muon_workspace(job: Job) -> int:
    """It stacks all matrices of one shape, and holds about four such stacks."""
    stack = 2 * job.config.n_layers * job.config.dim * job.config.hidden_dim
    return 4 * 4 * min(stack, job.weights.trained_matrices) * (job.recipe.optimizer == "muon")
