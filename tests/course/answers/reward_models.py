import torch
from torch import nn
from torch.nn import functional as F

from tests.course.marks import right, wrong


@right("loss")
def loss_by_softplus(chosen, rejected):
    return F.softplus(rejected - chosen).sum() / len(chosen)


@right("loss")
def loss_as_a_choice_of_two(a, b):
    return F.cross_entropy(torch.stack([a, b], 1), torch.zeros(len(a), dtype=torch.long))


@wrong("loss", "rounds to 0")
def loss_in_two_steps(a, b):
    return -torch.log(torch.sigmoid(a - b)).mean()


@wrong("loss", "favour the worse")
def loss_backwards(a, b):
    return F.softplus(a - b).mean()


@wrong("loss", "minus that", "Take their mean")
def loss_as_a_likelihood(a, b):
    return F.logsigmoid(a - b).sum()


@wrong("loss", "one easy pair")
def loss_of_the_means(a, b):
    return -F.logsigmoid(a.mean() - b.mean())


@wrong("loss", "subtract first")
def loss_of_each_score(a, b):
    return (F.softplus(-a) - F.softplus(-b)).mean()


@right("head")
def head_row_by_row(hidden, lengths, weight):
    return torch.stack([row[n - 1].dot(weight) for row, n in zip(hidden, lengths, strict=True)])


@right("head")
def head_by_gather(hidden, lengths, weight):
    return (hidden * weight).sum(-1).gather(1, lengths[:, None] - 1).squeeze(1)


@wrong("head", "is padding")
def head_on_the_last_column(hidden, lengths, weight):
    return hidden[:, -1] @ weight


@wrong("head", "one past the end")
def head_off_by_one(hidden, lengths, weight):
    return hidden[torch.arange(len(hidden)), lengths] @ weight


@wrong("head", "from every row")
def head_with_a_slice(hidden, lengths, weight):
    return hidden[:, lengths - 1] @ weight


@wrong("head", "first token")
def head_as_in_bert(hidden, lengths, weight):
    return hidden[:, 0] @ weight


class Scorer(nn.Module):
    def __init__(self, trunk, dim):
        super().__init__()
        self.trunk = trunk
        self.weight = nn.Parameter(torch.zeros(dim))


def padded(rows, **options):
    return nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True, **options)


@right("model")
class ModelRowByRow(Scorer):
    def forward(self, rows):
        return torch.stack([self.trunk(torch.tensor([row]))[0, -1] @ self.weight for row in rows])


@right("model")
class ModelPaddedWithOnes(Scorer):
    def forward(self, rows):
        hidden = self.trunk(padded(rows, padding_value=1))
        return head_by_gather(hidden, torch.tensor([len(row) for row in rows]), self.weight)


@wrong("model", "is padding")
class ModelThatMeasuresAfterPadding(Scorer):
    def forward(self, rows):
        rows = padded(rows)
        return head_by_gather(self.trunk(rows), torch.tensor([len(r) for r in rows]), self.weight)


@wrong("model", "0 is a real token")
class ModelThatCountsIds(Scorer):
    def forward(self, rows):
        tokens = padded(rows)
        return head_row_by_row(self.trunk(tokens), tokens.count_nonzero(1), self.weight)


@wrong("model", "on the left")
class ModelPaddedOnTheLeft(Scorer):
    def forward(self, rows):
        return self.trunk(padded(rows, padding_side="left"))[:, -1] @ self.weight


@wrong("model", "same length")
class ModelWithoutPadding(Scorer):
    def forward(self, rows):
        return self.trunk(torch.tensor(rows))[:, -1] @ self.weight


@wrong("model", "start at zero")
class ModelWithARandomHead(ModelRowByRow):
    def __init__(self, trunk, dim):
        super().__init__(trunk, dim)
        nn.init.normal_(self.weight)


@wrong("head", "one past the end")
def head_in_a_loop_one_past(hidden, lengths, weight):
    return torch.stack([(h[n] * weight).sum() for h, n in zip(hidden, lengths, strict=True)])


@wrong("model", "batch_first=True")
class PaddedTimeFirst(nn.Module):
    def __init__(self, trunk, dim):
        super().__init__()
        self.trunk, self.weight = trunk, nn.Parameter(torch.zeros(dim))

    def forward(self, rows):
        hidden = self.trunk(nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows]))
        last = torch.tensor([len(row) - 1 for row in rows])
        return hidden[torch.arange(len(hidden)), last] @ self.weight
