import math

import torch

from tests.course.marks import right, wrong


@right("positions")
def number_by_number(T, D):
    table = torch.zeros(T, D)
    for t in range(T):
        for i in range(D // 2):
            table[t, 2 * i] = math.sin(t / 10000 ** (2 * i / D))
            table[t, 2 * i + 1] = math.cos(t / 10000 ** (2 * i / D))
    return table


@right("positions")
def a_cosine_is_a_shifted_sine(T, D):
    column = torch.arange(D)
    speeds = torch.exp(-math.log(10000) * (column - column % 2) / D)
    return torch.sin(torch.outer(torch.arange(T).float(), speeds) + column % 2 * math.pi / 2)


@wrong("positions", "all the sines first")
def joined_end_to_end(T, D):
    angles = torch.arange(T).unsqueeze(1) * 10000 ** (-torch.arange(0, D, 2) / D)
    return torch.cat([angles.sin(), angles.cos()], 1)


@wrong("positions", "already 2i")
def doubles_the_column(T, D):
    table = torch.zeros(T, D)
    for i in range(0, D, 2):
        table[:, i] = torch.sin(torch.arange(T) / 10000 ** (2 * i / D))
        table[:, i + 1] = torch.cos(torch.arange(T) / 10000 ** (2 * i / D))
    return table


@wrong("positions", "different angle")
def an_angle_for_each_column(T, D):
    angles = torch.arange(T)[:, None] / 10000 ** (torch.arange(D) / D)
    return torch.where(torch.arange(D) % 2 == 0, angles.sin(), angles.cos())


@right("mask")
def from_a_triangle(T, prefix):
    allowed = torch.ones(T, T, dtype=torch.bool).tril()
    allowed[:, :prefix] = True
    return allowed


@right("mask")
def from_lists(T, prefix):
    return torch.tensor([[s < max(t + 1, prefix) for s in range(T)] for t in range(T)])


@wrong("mask", "fill its columns")
def fills_the_rows(T, prefix):
    allowed = torch.ones(T, T).tril().bool()
    allowed[:prefix] = True
    return allowed


@wrong("mask", "holds numbers")
def ones_and_zeros(T, prefix):
    allowed = torch.tril(torch.ones(T, T))
    allowed[:, :prefix] = 1
    return allowed


@wrong("mask", "one token too long", "cannot see itself")
def both_comparisons_wrong(T, prefix):
    return torch.tensor([[s < t or s <= prefix for s in range(T)] for t in range(T)])


@right("decoder_block")
def with_names(x, memory, causal, own, cross, mlp):
    back = own(x, read=x, allowed=causal)
    across = cross(x + back, memory, None)
    return x + back + across + mlp(x + back + across)


@right("decoder_block")
def in_a_loop(x, memory, causal, own, cross, mlp):
    for step in (lambda h: own(h, h, causal), lambda h: cross(h, memory), mlp):
        x = step(x) + x
    return x


@wrong("decoder_block", "has no mask")
def peeks(x, memory, causal, own, cross, mlp):
    x = x + own(x, x)
    x = x + cross(x, memory)
    return x + mlp(x)


@wrong("decoder_block", "You mask the cross-attention")
def masks_both(x, memory, causal, own, cross, mlp):
    x = x + own(x, x, causal)
    x = x + cross(x, memory, causal)
    return x + mlp(x)


@wrong("decoder_block", "the target that asks")
def the_wrong_way_round(x, memory, causal, own, cross, mlp):
    x = x + own(x, x, causal)
    x = x + cross(memory, x)
    return x + mlp(x)


@wrong("decoder_block", "replaces `x`")
def a_plain_chain(x, memory, causal, own, cross, mlp):
    return mlp(cross(own(x, x, causal), memory))


@wrong("decoder_block", "told what to read")
def reads_nothing(x, memory, causal, own, cross, mlp):
    x = x + own(x, allowed=causal)
    x = x + cross(x, memory)
    return x + mlp(x)


@right("greedy")
def into_a_buffer(model, source, written, steps):
    B, T = written.shape
    out = torch.zeros(B, T + steps, dtype=torch.long)
    out[:, :T] = written
    for t in range(T, T + steps):
        out[:, t] = model(source, out[:, :t]).softmax(-1).max(-1).indices[:, t - 1]
    return out


@right("greedy")
def text_by_text(model, source, written, steps):
    texts = written.tolist()
    for row, text in zip(source, texts, strict=True):
        for _ in range(steps):
            text.append(int(model(row[None], torch.tensor([text]))[0, -1].argmax()))
    return torch.tensor(texts)


@wrong("greedy", "only the newest token")
def feeds_back_one_token(model, source, written, steps):
    columns = list(written.split(1, dim=1))
    for _ in range(steps):
        columns.append(model(source, columns[-1]).argmax(-1))
    return torch.hstack(columns)


@wrong("greedy", "only the new tokens")
def drops_the_start(model, source, written, steps):
    return into_a_buffer(model, source, written, steps)[:, written.shape[1] :]


@wrong("greedy", "position `step`")
def indexes_by_the_step(model, source, written, steps):
    for i in range(steps):
        written = torch.column_stack([written, model(source, written)[:, i].argmax(1)])
    return written


@wrong("greedy", "`keepdim=True`")
def joins_a_flat_tensor(model, source, written, steps):
    for _ in range(steps):
        written = torch.cat([written, model(source, written)[:, -1].argmax(-1)], dim=1)
    return written


@wrong("greedy", "along the batch")
def joins_downwards(model, source, written, steps):
    for _ in range(steps):
        written = torch.cat([written, model(source, written)[:, -1:].argmax(-1)])
    return written


@wrong("greedy", "`argmax` gives")
def appends_the_score(model, source, written, steps):
    for _ in range(steps):
        written = torch.cat([written, model(source, written)[:, -1:].amax(-1)], dim=1)
    return written


@wrong("positions", "whole exponent in brackets")
def positions_no_brackets_on_the_power(T, D):
    out = torch.zeros(T, D)
    for t in range(T):
        for i in range(D // 2):
            angle = t / 10000**2 * i / D
            out[t, 2 * i] = math.sin(angle)
            out[t, 2 * i + 1] = math.cos(angle)
    return out


@wrong("positions", "always 0")
def positions_floor_division(T, D):
    out = torch.zeros(T, D)
    for t in range(T):
        for i in range(D // 2):
            angle = t / 10000 ** (2 * i // D)
            out[t, 2 * i] = math.sin(angle)
            out[t, 2 * i + 1] = math.cos(angle)
    return out


@wrong("decoder_block", "asks with the block's input")
def decoder_block_cross_asks_with_the_old_x(x, memory, causal, own, cross, mlp):
    a = x + own(x, x, causal)
    b = a + cross(x, memory)
    return b + mlp(b)


@wrong("decoder_block", "MLP's result to the block's input")
def decoder_block_residual_from_the_input(x, memory, causal, own, cross, mlp):
    a = x + own(x, x, causal)
    b = a + cross(a, memory)
    return x + mlp(b)


@wrong("greedy", "that you began with")
def greedy_joins_to_the_start(model, source, written, steps):
    out = written
    for _ in range(steps):
        new = model(source, out)[:, -1].argmax(-1, keepdim=True)
        out = torch.cat([written, new], dim=1)
    return out


@wrong("positions", "columns i and i + 1")
def positions_in_overlapping_columns(T, D):
    table = torch.zeros(T, D)
    for i in range(D // 2):
        angle = torch.arange(T) / 10000 ** (2 * i / D)
        table[:, i], table[:, i + 1] = angle.sin(), angle.cos()
    return table
