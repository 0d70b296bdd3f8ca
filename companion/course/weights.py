"""Give a learner's module the weights of ours."""

from torch import Tensor, nn

from companion.errors import CompanionError


class WrongParameters(CompanionError):
    """The learner's module has no place for our weights. The message is the diagnosis."""


def share_weights(ours: nn.Module, theirs: nn.Module) -> dict[str, nn.Parameter]:
    """Point their parameters at our numbers, and return their parameters under our names."""
    wanted, found = dict(ours.named_parameters()), dict(theirs.named_parameters())
    for name in [name for name in wanted if name not in found]:
        # Another name will do, where only one parameter can be meant.
        shape = wanted[name].shape
        rivals = [n for n in wanted if n not in found and wanted[n].shape == shape]
        spare = [n for n in found if n not in wanted and found[n].shape == shape]
        if len(rivals) == len(spare) == 1:
            found[name] = found.pop(spare[0])

    if problem := _compare(wanted, found, theirs):
        raise WrongParameters(problem)
    for name, parameter in found.items():
        parameter.data = wanted[name].data
    return found


def _compare(
    wanted: dict[str, nn.Parameter], found: dict[str, nn.Parameter], theirs: nn.Module
) -> str | None:
    missing = [name for name in wanted if name not in found]
    extra = [name for name in found if name not in wanted]
    if biases := [name for name in extra if name.endswith("bias")]:
        return f"Your module has a bias ({_listed(biases)}), and Llama has none: use `bias=False`."
    for name in missing:
        if isinstance(getattr(theirs, name, None), Tensor):
            return (
                f"`{name}` is a plain tensor, so no optimizer would ever train it. "
                "Wrap it in `nn.Parameter`."
            )
        if name in dict(theirs.named_parameters(remove_duplicate=False)):
            return (
                f"`{name}` is the same object as another parameter. Each needs its own layer, "
                "except that a head shares the embedding's weight if `config.tie_embeddings`."
            )
    if missing:
        return (
            f"Your module lacks {_listed(missing)}. It has {_listed(list(found)) or 'nothing'}. "
            "Store each layer on `self` under the name that the task gives: real weights are "
            "loaded by name."
        )
    if extra:
        return f"Your module has parameters that it does not need: {_listed(extra)}."
    for name, parameter in wanted.items():
        right, shape = tuple(parameter.shape), tuple(found[name].shape)
        if shape != right:
            swapped = " The sizes are swapped: `nn.Linear` takes the input's width first."
            return f"`{name}` has shape {shape} and should have {right}." + (
                swapped if shape == right[::-1] else ""
            )
    return None


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
