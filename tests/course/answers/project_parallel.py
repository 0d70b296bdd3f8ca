import torch
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_, parameters_to_vector, vector_to_parameters

from tests.course.marks import right, wrong


@right("shard")
def in_blocks(rows, rank, world_size):
    return rows[len(rows) * rank // world_size : len(rows) * (rank + 1) // world_size]


@right("shard")
def dealt_like_cards(rows, rank, world_size):
    return [row for i, row in enumerate(rows) if i % world_size == rank]


@wrong("shard", "drop those")
def rounded_down(rows, rank, world_size):
    n = len(rows) // world_size
    return rows[rank * n :][:n]


@wrong("shard", "round each share up")
def rounded_up(rows, rank, world_size):
    n = -(-len(rows) // world_size)
    return rows[rank * n :][:n]


@wrong("shard", "the same rows")
def without_rank(rows, rank, world_size):
    return rows[::world_size]


@right("broadcast")
def as_one_vector(model, rank, all_reduce):
    vector = parameters_to_vector(model.parameters())
    vector_to_parameters(all_reduce(vector * (rank == 0)), model.parameters())


@right("broadcast")
def by_the_state_dict(model, rank, all_reduce):
    state = model.state_dict()
    model.load_state_dict({k: all_reduce(0 * x if rank else x) for k, x in state.items()})


@wrong("broadcast", "the sum of all")
def adds_them_up(model, rank, all_reduce):
    for weight in model.parameters():
        weight.data = all_reduce(weight.data)


@wrong("broadcast", "keeps its own weights")
def renames(model, rank, all_reduce):
    for weight in model.parameters():
        weight = all_reduce(weight * (rank == 0))


@wrong("broadcast", "would hang")
def only_rank_0_calls(model, rank, all_reduce):
    if rank == 0:
        adds_them_up(model, rank, all_reduce)


def send(bucket, all_reduce):
    total = all_reduce(parameters_to_vector(bucket))
    pieces = total.split([x.numel() for x in bucket])
    return [piece.reshape(x.shape) for piece, x in zip(pieces, bucket, strict=True)]


@right("sum_in_buckets")
def whole_tensors(tensors, limit, all_reduce, last=True):
    sums, bucket = [], []
    for x in tensors:
        if bucket and sum(map(torch.numel, [*bucket, x])) > limit:
            sums, bucket = sums + send(bucket, all_reduce), []
        bucket.append(x)
    return sums + send(bucket, all_reduce) if last else sums


@right("sum_in_buckets")
def cut_anywhere(tensors, limit, all_reduce):
    return send(tensors, lambda x: torch.cat([all_reduce(part) for part in x.split(limit)]))


@wrong("sum_in_buckets", "5 calls where 3 would do")
def one_by_one(tensors, limit, all_reduce):
    return [all_reduce(x) for x in tensors]


@wrong("sum_in_buckets", "the limit is 10")
def all_at_once(tensors, limit, all_reduce):
    return send(tensors, all_reduce)


@wrong("sum_in_buckets", "send the last one")
def forgets_the_last(tensors, limit, all_reduce):
    return whole_tensors(tensors, limit, all_reduce, last=False)


def summed_loss(logits, targets):
    return F.cross_entropy(logits.transpose(1, 2), targets, reduction="sum")


def count_of(rows):
    return torch.tensor(sum(int((targets >= 0).sum()) for _, targets in rows))


@right("backward")
def counting_first(model, rows, all_reduce, loss_of=summed_loss, count=None):
    count, total = count or all_reduce(count_of(rows)), torch.zeros(())
    model.zero_grad()
    for inputs, targets in rows:
        loss = loss_of(model(inputs), targets) / count
        loss.backward()
        total = total + loss
    for weight in model.parameters():
        weight.grad = all_reduce(torch.zeros_like(weight) if weight.grad is None else weight.grad)
    return all_reduce(total)


@right("backward")
def by_one_graph(model, rows, all_reduce):
    weights = list(model.parameters())
    loss = 0 * parameters_to_vector(weights).sum() + sum(summed_loss(model(x), y) for x, y in rows)
    *grads, loss, count = send(
        [*torch.autograd.grad(loss, weights), loss, count_of(rows).float()], all_reduce
    )
    for weight, grad in zip(weights, grads, strict=True):
        weight.grad = grad / count
    return (loss / count).item()


@wrong("backward", "each rank's own mean")
def mean_of_means(model, rows, all_reduce):
    count = count_of(rows).clamp(min=1) * all_reduce(torch.tensor(1))
    return counting_first(model, rows, all_reduce, count=count)


@wrong("backward", "count the targets of -100")
def counts_every_position(model, rows, all_reduce):
    count = all_reduce(torch.tensor(sum(y.numel() for _, y in rows)))
    return counting_first(model, rows, all_reduce, count=count)


@wrong("backward", "would hang")
def leaves_with_no_rows(model, rows, all_reduce):
    if not rows:
        for weight in model.parameters():
            weight.grad = torch.zeros_like(weight)
        return 0.0
    return counting_first(model, rows, all_reduce)


@wrong("backward", "large logits")
def log_of_softmax(model, rows, all_reduce):
    def loss_of(logits, targets):
        return F.nll_loss(logits[0].softmax(-1).log(), targets[0], reduction="sum")

    return counting_first(model, rows, all_reduce, loss_of)


def steps(model, optimizer, shares, all_reduce, backward=counting_first, limit=1.0):
    for rows in shares:
        optimizer.zero_grad()
        loss = backward(model, rows, all_reduce)
        clip_grad_norm_(model.parameters(), limit)
        optimizer.step()
        yield loss


@right("train")
def from_the_stages(model, optimizer, batches, rank, world_size, all_reduce, **options):
    as_one_vector(model, rank, all_reduce)
    shares = [in_blocks(batch, rank, world_size) for batch in batches]
    return list(steps(model, optimizer, shares, all_reduce, **options))


@right("train")
def clipping_by_hand(model, optimizer, batches, rank, world_size, all_reduce):
    by_the_state_dict(model, rank, all_reduce)
    losses = []
    for batch in batches:
        losses += [by_one_graph(model, dealt_like_cards(batch, rank, world_size), all_reduce)]
        norm = sum(weight.grad.square().sum() for weight in model.parameters()).sqrt()
        for weight in model.parameters():
            weight.grad /= max(1, norm)
        optimizer.step()
    return losses


@wrong("train", "starts from its own weights")
def no_common_start(model, optimizer, batches, rank, world_size, all_reduce):
    return list(steps(model, optimizer, [b[rank::world_size] for b in batches], all_reduce))


@wrong("train", "not clipped")
def never_clips(*arguments):
    return from_the_stages(*arguments, limit=1e9)


@wrong("train", "only its share")
def everyone_reads_everything(model, optimizer, batches, rank, world_size, all_reduce):
    as_one_vector(model, rank, all_reduce)
    return list(steps(model, optimizer, batches, all_reduce))


@wrong("shard", "two colons")
def shard_colon(rows, rank, world_size):
    return rows[rank:world_size]


@wrong("broadcast", "bring ones")
def broadcast_ones(model, rank, all_reduce):
    with torch.no_grad():
        for w in model.parameters():
            w.copy_(all_reduce(w if rank == 0 else torch.ones_like(w)))


@wrong("broadcast", "Replace them")
def broadcast_added(model, rank, all_reduce):
    with torch.no_grad():
        for w in model.parameters():
            w.add_(all_reduce(w if rank == 0 else torch.zeros_like(w)))


@wrong("sum_in_buckets", "start it again")
def sum_in_buckets_no_reset(tensors, limit, all_reduce):
    groups, size = [[]], 0
    for t in tensors:
        if groups[-1] and size + t.numel() > limit:
            groups.append([])
        groups[-1].append(t)
        size += t.numel()
    out = []
    for g in groups:
        flat = all_reduce(torch.cat([t.flatten() for t in g]))
        out += [p.view_as(t) for p, t in zip(flat.split([t.numel() for t in g]), g, strict=True)]
    return out


@wrong("sum_in_buckets", "`numel()`")
def sum_in_buckets_len(tensors, limit, all_reduce):
    groups, size = [[]], 0
    for t in tensors:
        if groups[-1] and size + len(t) > limit:
            groups.append([])
            size = 0
        groups[-1].append(t)
        size += len(t)
    out = []
    for g in groups:
        flat = all_reduce(torch.cat([t.flatten() for t in g]))
        out += [p.view_as(t) for p, t in zip(flat.split([t.numel() for t in g]), g, strict=True)]
    return out


@wrong("backward", "last row is in the loss")
def backward_last_row(model, rows, all_reduce):
    model.zero_grad()
    total, count = 0.0, 0
    for x, y in rows:
        loss = F.cross_entropy(model(x)[0], y[0], reduction="sum")
        loss.backward()
        total = loss.item()
        count += int((y != -100).sum())
    total, count = all_reduce(torch.tensor([total, count]))
    for w in model.parameters():
        w.grad = all_reduce(torch.zeros_like(w) if w.grad is None else w.grad) / count
    return float(total / count)


@wrong("train", "only once")
def train_step_outside(model, optimizer, batches, rank, world_size, all_reduce):
    as_one_vector(model, rank, all_reduce)
    losses = []
    for batch in batches:
        losses.append(counting_first(model, in_blocks(batch, rank, world_size), all_reduce))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return losses


@wrong("sum_in_buckets", "number of pieces")
def sum_in_buckets_chunk_for_split(tensors, limit, all_reduce):
    flat = torch.cat([t.reshape(-1) for t in tensors])
    flat = torch.cat([all_reduce(piece) for piece in flat.chunk(limit)])
    pieces = flat.split([t.numel() for t in tensors])
    return [p.view(t.shape) for p, t in zip(pieces, tensors, strict=True)]
