"""What is wrong with a run, and what to change: `health(run)`, or `companion health RUN`."""

from pathlib import Path

from companion.errors import CompanionError
from companion.launch import Run
from companion.run import RunFolder
from companion.workflows.health import checks, stability
from companion.workflows.health.history import FEWEST, STEPS_TO_JUDGE, History, read_history
from companion.workflows.health.report import Finding, Report

__all__ = ["Finding", "Report", "health"]


def health(run: Run | str | Path) -> Report:
    """Examine a run in any state. In a notebook, the result shows itself."""
    folder = RunFolder(run.path if isinstance(run, Run) else run)
    if not folder.exists() and (inside := sorted(folder.path.glob("*/status.json"))):
        names = ", ".join(status.parent.name for status in inside)
        raise CompanionError(f"{folder.path} is not a run itself. Name one inside it: {names}.")
    state = Run(folder.path).state
    error = str(folder.read_status().get("error") or "") if state == "failed" else ""
    history = read_history(folder)

    findings = _diagnose(history, error) if history else []
    if state in ("failed", "killed") and not (history and stability.not_finite(error)):
        findings.insert(0, checks.ended_badly(state, error))
    return Report(
        path=folder.path,
        state=state,
        step=history.step if history else 0,
        findings=findings,
        notes=[] if findings and findings[0].kind == "diverged" else _blind_spots(history),
        metrics=history.records if history else [],
    )


def _diagnose(run: History, error: str) -> list[Finding]:
    """One illness has many symptoms, so only the first cause that fits the loss is named."""
    if run.recipe.objective == "grpo":
        return _diagnose_grpo(run, error)
    exploding = stability.exploding_gradients(run)
    unstable = stability.diverged(run, error) or (None if exploding else stability.bounced(run))
    cause = (
        unstable
        or checks.zero_lr(run)
        or checks.equal_halves(run)
        or stability.vanishing_gradients(run)
        or checks.nothing_to_learn(run)
        or (None if exploding else checks.guessing(run) if run.compares else checks.stuck(run))
    )
    overfitting = None if unstable else checks.overfitting(run)
    found = (cause, exploding, overfitting, checks.drifted(run), checks.starved(run))
    return [finding for finding in found if finding]


def _diagnose_grpo(run: History, error: str) -> list[Finding]:
    cause = (
        stability.diverged(run, error)
        or checks.zero_lr(run)
        or checks.reward_fell(run)
        or checks.no_signal(run)
    )
    return [found for found in (cause, checks.rambling(run), checks.starved(run)) if found]


def _blind_spots(run: History | None) -> list[str]:
    """No finding is good news only where there was something to look at."""
    if run is None:
        return ["No training step has been logged, so there is no curve to judge."]
    notes = []
    if run.recipe.objective == "grpo":
        notes.append("A reward that is being gamed rises like any other. Read samples.jsonl.")
        if len(run.loss) < 2 * FEWEST:
            notes.append("It is too early to judge the reward: that takes 10 logged steps.")
    elif not run.has_had_time:
        notes.append(
            f"It is too early to tell whether the loss is stuck: that takes {STEPS_TO_JUDGE} "
            "steps, the end of the warm-up, and 10 logged losses."
        )
    if len(run.val) < 3 and run.recipe.objective != "grpo":
        notes.append("Overfitting was not checked: that takes three measurements of val_loss.")
    if run.recipe.trainer == "transformers":
        notes.append("Starvation was not checked: Trainer does not time the wait for its data.")
    if run.data is None:
        notes.append("The packed data could not be read, so only the curves were checked.")
    return notes
