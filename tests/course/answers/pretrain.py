import math
from itertools import chain, count, islice

import torch

from tests.course.marks import right, wrong


@right("bits_per_byte")
def from_the_chance(loss, tokens, text):
    return -math.log2(math.exp(-loss) ** tokens) / len(bytes(text, "utf-8"))


@right("bits_per_byte")
def from_the_ratio(loss, tokens, text):
    bytes_per_token = len(text.encode("utf8")) / tokens
    return loss * math.log2(math.e) / bytes_per_token


@wrong("bits_per_byte", "count characters")
def per_character(loss, tokens, text):
    return loss * tokens / math.log(2) / len(text)


@wrong("bits_per_byte", "in nats", "count characters")
def nats_per_character(loss, tokens, text):
    return loss * tokens / len(text)


@wrong("bits_per_byte", "mean for one token")
def forgets_the_tokens(loss, tokens, text):
    return loss / math.log(2) / len(text.encode())


@right("rows_for")
def by_replaying(step, batch_size, n_rows, order):
    stream = chain.from_iterable(map(order, count()))
    return list(islice(stream, (step - 1) * batch_size, step * batch_size))


@right("rows_for")
def by_arithmetic(step, batch_size, n_rows, order):
    end = step * batch_size
    return tuple(order(i // n_rows)[i % n_rows] for i in range(end - batch_size, end))


@wrong("rows_for", "cut short")
def one_slice(step, batch_size, n_rows, order):
    epoch, start = divmod((step - 1) * batch_size, n_rows)
    return order(epoch)[start : start + batch_size]


@wrong("rows_for", "skip the first batch", "for each place")
def wraps_round(step, batch_size, n_rows, order):
    shuffled = order(step * batch_size // n_rows)
    return [shuffled[(step * batch_size + i) % n_rows] for i in range(batch_size)]


@wrong("rows_for", "order of epoch 0")
def shuffles_once(step, batch_size, n_rows, order):
    return (order(0) * 100)[(step - 1) * batch_size : step * batch_size]


@right("checkpoint")
class InATuple:
    def __init__(self, path):
        self.path = path

    def save(self, model, optimizer, step):
        state = model.state_dict(), optimizer.state_dict(), torch.random.get_rng_state(), step
        torch.save(state, self.path)

    def load(self, model, optimizer):
        weights, averages, dice, step = torch.load(self.path)
        torch.random.set_rng_state(dice)
        optimizer.load_state_dict(averages)
        model.load_state_dict(weights)
        return step


@right("checkpoint")
class SavedUnderAnotherName(InATuple):
    def save(self, model, optimizer, step):
        draft = self.path.with_suffix(".draft")
        InATuple(draft).save(model, optimizer, torch.tensor(step))
        draft.replace(self.path)


@wrong("checkpoint", "starts afresh", "random numbers are not")
class WeightsOnly(InATuple):
    def load(self, model, optimizer):
        weights, _, _, step = torch.load(self.path)
        model.load_state_dict(weights)
        return step


@wrong("checkpoint", "whole object")
class PicklesTheModel(InATuple):
    def save(self, model, optimizer, step):
        torch.save((model, optimizer, torch.get_rng_state(), step), self.path)


@wrong("checkpoint", "restore the seed")
class Reseeds(InATuple):
    def save(self, model, optimizer, step):
        state = model.state_dict(), optimizer.state_dict(), torch.initial_seed(), step
        torch.save(state, self.path)

    def load(self, model, optimizer):
        weights, averages, seed, step = torch.load(self.path)
        model.load_state_dict(weights)
        optimizer.load_state_dict(averages)
        torch.manual_seed(seed)
        return step


@wrong("checkpoint", "through the file")
class ForgetfulCheckpoint(InATuple):
    def save(self, model, optimizer, step):
        self.step = step
        super().save(model, optimizer, 0)

    def load(self, model, optimizer):
        super().load(model, optimizer)
        return self.step


@wrong("checkpoint", "You fill `optimizer.state` yourself")
class AssignsTheState(InATuple):
    def load(self, model, optimizer):
        weights, saved, dice, step = torch.load(self.path)
        model.load_state_dict(weights)
        optimizer.state = saved["state"]
        torch.set_rng_state(dice)
        return step


@wrong("checkpoint", "You fill `optimizer.state` yourself")
class CopiesTheState(AssignsTheState):
    def save(self, model, optimizer, step):
        state = model.state_dict(), {"state": dict(optimizer.state)}, torch.get_rng_state(), step
        torch.save(state, self.path)


@wrong("rows_for", "swapped")
def unpacks_backwards(step, batch_size, n_rows, order):
    out = []
    for p in range((step - 1) * batch_size, step * batch_size):
        i, e = divmod(p, n_rows)
        out.append(order(e)[i])
    return out
