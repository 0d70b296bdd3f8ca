import torch
from torch import nn
from torch.nn import functional as F

from tests.course.marks import right, wrong


@right("lookup")
def lookup_by_indexing(table, tokens):
    return table[tokens]


@right("lookup")
def lookup_by_one_hot(table, ids):
    return F.one_hot(ids, len(table)).float() @ table


@right("lookup")
def lookup_by_loops(table, tokens):
    return torch.stack([torch.stack([table[i] for i in text]) for text in tokens])


@wrong("lookup", "pick columns")
def lookup_of_columns(table, tokens):
    return table[:, tokens]


@wrong("lookup", "Ids start at 0")
def lookup_from_one(table, tokens):
    return table[tokens - 1]


@wrong("lookup", "one long list")
def lookup_left_flat(table, tokens):
    return table.index_select(0, tokens.view(-1))


@wrong("lookup", "num_classes")
def lookup_with_short_one_hots(table, tokens):
    return F.one_hot(tokens).float() @ table


@wrong("lookup", ".float()")
def lookup_with_whole_one_hots(table, tokens):
    return F.one_hot(tokens, len(table)) @ table


@wrong("lookup", "new `nn.Embedding`")
def lookup_in_a_new_layer(table, tokens):
    return nn.Embedding(*table.shape)(tokens)


@wrong("lookup", "ids first")
def lookup_with_swapped_arguments(table, tokens):
    return F.embedding(table, tokens)


@wrong("lookup", "other way")
def lookup_backwards(table, tokens):
    return tokens[table]


@wrong("lookup", "flat list")
def lookup_by_index_select(table, tokens):
    return torch.index_select(table, 0, tokens)


@wrong("lookup", "no gradient reaches `table`")
def lookup_through_lists(table, tokens):
    return torch.tensor([[table[i].tolist() for i in text] for text in tokens])


@right("gradient")
def gradient_by_loops(tokens, upstream, vocab_size):
    grad = torch.zeros(vocab_size, upstream.shape[2])
    for b in range(tokens.shape[0]):
        for t in range(tokens.shape[1]):
            grad[tokens[b, t]] += upstream[b, t]
    return grad


@right("gradient")
def gradient_by_one_hot(tokens, upstream, V):
    return torch.einsum("btv,btd->vd", F.one_hot(tokens, V).float(), upstream)


@right("gradient")
def gradient_by_autograd(tokens, upstream, V):
    table = torch.zeros(V, upstream.shape[-1], requires_grad=True)
    table[tokens].backward(upstream)
    return table.grad


@wrong("gradient", "only its last gradient")
def gradient_added_all_at_once(tokens, upstream, V):
    grad = torch.zeros(V, upstream.shape[-1])
    grad[tokens] += upstream
    return grad


@wrong("gradient", "within one text")
def gradient_added_a_text_at_a_time(tokens, upstream, V):
    grad = torch.zeros(V, upstream.shape[-1])
    for ids, rows in zip(tokens, upstream, strict=True):
        grad[ids] += rows
    return grad


@wrong("gradient", "sum over B")
def gradient_for_each_text(tokens, upstream, V):
    return F.one_hot(tokens, V).float().transpose(1, 2) @ upstream


@wrong("gradient", "average the gradients")
def gradient_averaged(tokens, upstream, V):
    grad = torch.zeros(V, upstream.shape[-1])
    for i in tokens.unique():
        grad[i] = upstream[tokens == i].mean(0)
    return grad


@wrong("gradient", "Flatten")
def gradient_not_flattened(tokens, upstream, V):
    return torch.zeros(V, upstream.shape[-1]).index_add(0, tokens, upstream)


@right("similarity")
def similarity_built_in(table, vector):
    return F.cosine_similarity(table, vector[None])


@right("similarity")
def similarity_row_by_row(table, v):
    return torch.stack([row.dot(v) / (row.dot(row) * v.dot(v) + 1e-8).sqrt() for row in table])


@wrong("similarity", "plain dot products")
def similarity_unscaled(table, vector):
    return table @ vector


@wrong("similarity", "whole table")
def similarity_with_one_norm(table, vector):
    return table @ vector / (table.norm() * vector.norm())


@wrong("similarity", "brackets")
def similarity_without_brackets(table, vector):
    return table @ vector / table.norm(dim=1) * vector.norm()


@wrong("similarity", "(V, V)")
def similarity_broadcast(table, vector):
    return table @ vector / (table.norm(dim=1, keepdim=True) * vector.norm())


@wrong("similarity", "not by the length of `vector`")
def similarity_half_done(table, vector):
    return F.normalize(table) @ vector


@wrong("gradient", "one number repeated")
def gradient_summed_without_an_axis(tokens, upstream, vocab_size):
    grad = torch.zeros(vocab_size, upstream.shape[-1])
    for i in range(vocab_size):
        grad[i] = upstream[tokens == i].sum()
    return grad


@wrong("gradient", "keep what they return")
def gradient_thrown_away(tokens, upstream, vocab_size):
    grad = torch.zeros(vocab_size, upstream.shape[-1])
    grad.index_add(0, tokens.flatten(), upstream.flatten(0, 1))
    return grad


@wrong("gradient", "inside a loop")
def gradient_returned_early(tokens, upstream, vocab_size):
    grad = torch.zeros(vocab_size, upstream.shape[-1])
    for token, arrival in zip(tokens.flatten(), upstream.flatten(0, 1), strict=True):
        grad[token] += arrival
        return grad


@right("similarity")
def similarity_through_plain_numbers(table, vector):
    return torch.tensor([(row @ vector / (row.norm() * vector.norm())).item() for row in table])


@wrong("similarity", "only one axis")
def similarity_with_the_default_axis(table, vector):
    return F.normalize(table) @ F.normalize(vector)


@wrong("similarity", "Write `dim=-1`")
def similarity_with_an_unnamed_last_axis(table, vector):
    return table @ vector / (table.norm(-1) * vector.norm())


@wrong("similarity", "Write `dim=1`")
def similarity_with_an_unnamed_axis(table, vector):
    return table @ vector / (table.norm(1) * vector.norm())


@wrong("similarity", "for each column")
def similarity_with_column_lengths(table, vector):
    return table @ vector / (table.norm(dim=0) * vector.norm())


@wrong("similarity", "counts entries")
def similarity_by_len(table, vector):
    return table @ vector / (len(table) * len(vector))


@wrong("gradient", "unused ids hold ones")
def gradient_written_over_ones(tokens, upstream, vocab_size):
    grad = upstream.new_ones(vocab_size, upstream.shape[-1])
    for i in tokens.unique():
        grad[i] = upstream[tokens == i].sum(0)
    return grad
