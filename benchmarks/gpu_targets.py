"""The targets of `gpu_check.py`. Each function takes the measurements so far, and yields the checks that they allow."""

MIN_DECODING_SPEEDUP = 3
MAX_STEP_TO_READING = 2
MIN_TRAINING_SPEEDUP = {"maths": 1.5, "tools": 4}
MIN_SHARE_OF_PLAN = 0.85
PLAIN_CASE = "plain"  # the speed of decoding has targets without an adapter

# lit-ft's answers may be this much further from the model's own choices than those of `generate`. Both differ from them
# by rounding, and a wrong cache costs several logits.
SHORTFALL_FACTOR = 3
SHORTFALL_MARGIN = 0.02


def _check(name, holds, detail):
    return {"check": name, "outcome": "passed" if holds else "failed", "detail": detail}


def _target(name, is_met, detail):
    return {"check": name, "outcome": "met" if is_met else "missed", "detail": detail}


def _by_contender(measurements, *keys):
    """Group measurements by their values for these keys, and then by contender."""
    groups = {}
    for figures in measurements:
        name = ", ".join(figures[key] for key in keys)
        groups.setdefault(name, {})[figures["contender"]] = figures
    return groups


def decoding(measurements):
    """Compare lit-ft's answers and speed with those of `generate`, and its step with the time of reading memory."""
    for case, contenders in _by_contender(measurements, "case").items():
        if (peer := contenders.pop("generate", None)) is None:
            continue
        for contender, figures in contenders.items():
            shortfall, peer_shortfall = figures["logit_shortfall"], peer["logit_shortfall"]
            yield _check(
                f"{contender} picks the model's own tokens ({case})",
                shortfall <= SHORTFALL_FACTOR * peer_shortfall + SHORTFALL_MARGIN,
                f"{shortfall:.3f} below the best logit, and generate {peer_shortfall:.3f}",
            )
        if case != PLAIN_CASE:
            continue

        ours = contenders["lit-ft"]
        speedup = peer["seconds"] / ours["seconds"]
        yield _target(
            f"decoding is {MIN_DECODING_SPEEDUP}× generate", speedup >= MIN_DECODING_SPEEDUP, f"{speedup:.2f}×"
        )
        step, reading = ours["step_seconds"], ours["reading_seconds"]
        yield _target(
            f"a decode step takes at most {MAX_STEP_TO_READING}× the reading of its weights and cache",
            step <= MAX_STEP_TO_READING * reading,
            f"{1000 * step:.1f} ms, and reading {1000 * reading:.1f}",
        )


def training(measurements):
    """Check that the trial batch allowed packing, and compare a LoRA step with that of the fastest peer so far."""
    for case, contenders in _by_contender(measurements, "model", "workload").items():
        if (ours := contenders.pop("lit-ft", None)) is None:
            continue
        yield _check(f"the 16-bit trial allows packing ({case})", ours["route"] == "PACKED", ours["route"])
        if contenders:
            fastest = min(contenders.values(), key=lambda figures: figures["seconds"])
            speedup, wanted = fastest["seconds"] / ours["seconds"], MIN_TRAINING_SPEEDUP[ours["workload"]]
            detail = f"{speedup:.2f}× {fastest['contender']}"
            yield _target(f"a LoRA step is {wanted}× the fastest peer ({case})", speedup >= wanted, detail)


def plan(measurements):
    """Check that no step took more than was planned, and that those after the first took nearly that.

    The first may take much less, because the optimizer makes its state only at the end of it.
    """
    for figures in measurements:
        shares = [peak / figures["planned_bytes"] for peak in figures["step_bytes"]]
        detail = ", ".join(f"{share:.0%}" for share in shares) + f" of {figures['planned_bytes'] / 1e9:.1f} GB"
        case = figures["case"]
        yield _target(f"no step exceeds the plan ({case})", max(shares) <= 1, detail)
        yield _target(f"the steps come near the plan ({case})", min(shares[1:]) >= MIN_SHARE_OF_PLAN, detail)
