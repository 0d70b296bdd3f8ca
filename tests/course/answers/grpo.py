import torch
from torch.nn import functional as F

from tests.course.marks import right, wrong


@right("reinforce")
def reinforce_by_distribution(logits, drawn, rewards):
    return (-torch.distributions.Categorical(logits=logits).log_prob(drawn) * rewards).mean()


@right("reinforce")
def reinforce_as_weighted_sft(logits, drawn, rewards):
    surprise = F.cross_entropy(logits.expand(len(drawn), -1), drawn, reduction="none")
    return surprise @ rewards.detach() / len(drawn)


@wrong("reinforce", "lower the reward")
def reinforce_uphill(logits, drawn, rewards):
    return (logits.softmax(0).log()[drawn] * rewards).mean()


@wrong("reinforce", "rounds to 0")
def reinforce_in_two_steps(logits, drawn, rewards):
    return -(logits.softmax(0)[drawn].log() * rewards).mean()


@wrong("reinforce", "counts them twice")
def reinforce_on_probabilities(logits, drawn, rewards):
    return -(logits.softmax(0)[drawn] * rewards).mean()


@wrong("reinforce", "raw logits", "their mean")
def reinforce_on_logits(logits, drawn, rewards):
    return -logits[drawn] @ rewards


@right("clipped")
def clipped_by_sign(new, old, advantages, clip):
    ratio = new.exp() / old.detach().exp()
    held = torch.where(advantages > 0, ratio.clamp(max=1 + clip), ratio.clamp(min=1 - clip))
    return held * advantages


@right("clipped")
def clipped_by_stacking(new, old, a, eps):
    ratio = torch.exp(new - old)
    return torch.stack([a * ratio, a * torch.clip(ratio, 1 - eps, 1 + eps)]).amin(0)


@wrong("clipped", "bring it back")
def clipped_without_a_minimum(new, old, a, eps):
    return (new - old).exp().clamp(1 - eps, 1 + eps) * a


@wrong("clipped", "Multiply first")
def clipped_from_above_only(new, old, a, eps):
    return (new - old).exp().clamp(max=1 + eps) * a


@wrong("clipped", "divide two logarithms")
def clipped_ratio_of_logs(new, old, a, eps):
    return torch.min(new / old * a, (new / old).clamp(1 - eps, 1 + eps) * a)


@wrong("clipped", "torch.minimum")
def clipped_with_pythons_min(new, old, a, eps):
    ratio = (new - old).exp()
    return min(ratio * a, ratio.clamp(1 - eps, 1 + eps) * a)


@right("advantages")
def advantages_row_by_row(rewards):
    return torch.stack([(row - row.mean()) / (row.std() + 1e-4) for row in rewards])


@right("advantages")
def advantages_with_a_smaller_guard(rewards):
    spread, mean = torch.std_mean(rewards.T, dim=0)
    return ((rewards.T - mean) / (spread + 1e-8)).T


@wrong("advantages", "easy prompt", "spread of the whole batch")
def advantages_over_the_batch(rewards):
    return (rewards - rewards.mean()) / (rewards.std() + 1e-4)


@wrong("advantages", "0 by 0")
def advantages_unguarded(rewards):
    return (rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True)


@wrong("advantages", "keepdim")
def advantages_without_keepdim(rewards):
    return (rewards - rewards.mean(1)) / (rewards.std(1) + 1e-4)


@wrong("advantages", "different prompts")
def advantages_down_the_columns(rewards):
    return (rewards - rewards.mean(0)) / (rewards.std(0) + 1e-4)


def shifted(prompt, reply):
    return (prompt + reply)[:-1], ([-100] * len(prompt) + reply)[1:]


def roll(asked, write, reward, group, row=shifted):
    pairs = list(zip(asked, write(asked), strict=True))
    marks = advantages_row_by_row(torch.tensor([reward(*pair) for pair in pairs]).view(-1, group))
    spread = [a.expand(len(r)) for a, (_, r) in zip(marks.flatten(), pairs, strict=True)]
    return [row(*pair) for pair in pairs], torch.cat(spread)


def side_by_side(prompts, group):
    return [prompts[i // group] for i in range(len(prompts) * group)]


@right("rollout")
def rollout_in_tensors(prompts, write, reward, group):
    rows, advantage = roll(side_by_side(prompts, group), write, reward, group)
    return [[torch.tensor(x), torch.tensor(y)] for x, y in rows], advantage


@right("rollout")
def rollout_group_by_group(prompts, write, reward, group):
    written, rows, out = iter(write(side_by_side(prompts, group))), [], []
    for prompt in prompts:
        replies = [next(written) for _ in range(group)]
        marks = torch.tensor([reward(prompt, reply) for reply in replies])
        for reply, mark in zip(replies, marks, strict=True):
            rows.append(shifted(prompt, reply))
            out += [float((mark - marks.mean()) / (marks.std() + 1e-4))] * len(reply)
    return rows, torch.tensor(out)


@wrong("rollout", "mixes prompts")
def rollout_of_a_repeated_list(prompts, write, reward, group):
    return roll(prompts * group, write, reward, group)


@wrong("rollout", "one `IGNORE` too many")
def rollout_with_a_long_mask(prompts, write, reward, group):
    def row(prompt, reply):
        return prompt + reply[:-1], [-100] * len(prompt) + reply

    return roll(side_by_side(prompts, group), write, reward, group, row)


@wrong("rollout", "more than once")
def rollout_one_reply_at_a_time(prompts, write, reward, group):
    asked = side_by_side(prompts, group)
    return roll(asked, lambda all_: [write([one])[0] for one in all_], reward, group)


@wrong("rollout", "single prompt")
def rollout_that_passes_one_prompt(prompts, write, reward, group):
    return roll(side_by_side(prompts, group), lambda all_: [*map(write, all_)], reward, group)


@wrong("rollout", "one reply to each prompt")
def rollout_without_groups(prompts, write, reward, group):
    return roll(prompts, write, reward, group)


@wrong("reinforce", "divide by V")
def reinforce_over_the_vocabulary(logits, drawn, rewards):
    return -(rewards @ (logits[drawn] - logits.logsumexp(0))) / len(logits)


@wrong("clipped", "Clamp the ratio alone")
def clipped_after_multiplying(new, old, advantages, clip):
    gain = (new - old).exp() * advantages
    return torch.minimum(gain, gain.clamp(1 - clip, 1 + clip))
