"""Reads a manifest's `verification` for people, whichever release wrote it."""

from .manifest import LENGTHS
from .verification import TRIALS, Verification


def why_unchecked(verification: Verification) -> str | None:
    if verification["reference"] == "the un-jitted graph":
        return "it was only compared with its own un-jitted graph"
    return verification.get("unchecked")


def warnings(verification: Verification) -> list[str]:
    if cause := why_unchecked(verification):
        remedy = "Install it, or give" if "onnxruntime is not installed" in cause else "Give"
        return [f"UNCHECKED: {cause}. {remedy} `known_good` outputs."]
    found = []
    if LENGTHS in verification.get("unseen", ()):
        found.append(
            "the lengths of its outputs would pass if halved, so the check says little of them. Give real `inputs`."
        )
    if unseen := [name for name in verification.get("unseen", ()) if name != LENGTHS]:
        found.append(
            f"output {', '.join(map(repr, unseen))} would pass with its values halved, so the check says little of it. "
            "Give real `inputs`."
        )
    has_tolerances = verification.get("given", {}).keys() >= verification.get("errors", {}).keys() - {LENGTHS}
    if TRIALS in verification.get("left_out", {}) and not has_tolerances:
        found.append(
            "the noise from which limits are measured stops this model from running on some samples. There each limit "
            "is a share of the output's largest value, which says little of small elements. Choose the share with "
            "`tolerance`."
        )
    if verification.get("failed_with_winograd"):
        found.append(
            "it failed its verification with Winograd's convolutions, so it has slower, direct ones. "
            "A profile with `winograd=False` saves the first attempt."
        )
    return found


def precision(verification: Verification) -> str:
    return ", ".join(dict.fromkeys(verification.get("precision", {}).values()))


def closeness(verification: Verification) -> str:
    if why_unchecked(verification):
        return ""
    worst = f"worst error {max(verification['errors'].values()):.2g}"
    if "share_of_limit" not in verification:
        return f"{worst}, limit {verification['tolerance']:g}"
    return f"{worst}, {max(verification['share_of_limit'].values()):.0%} of the limit at most"
