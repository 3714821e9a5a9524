import numpy as np

from graphpass.runtime import Value
from graphpass.verification.judging.chance import beyond_chance, varying
from graphpass.verification.running.search import Trial
from graphpass.verification.tolerance import Tolerance


def shifted(draw):
    return {"y": Value("float32", np.arange(100, dtype="float32") + draw)}


def judged(other):
    """BEFORE adds one normal draw to every element, and its first two draws fell close."""
    trial, random = Trial("", {}), np.random.default_rng(0)
    runs = ({trial: shifted(draw)} for draw in (0.0, 0.01, other))
    return beyond_chance(
        *runs, [("", "y")], lambda trials: {t: shifted(random.normal()) for t in trials}
    )


def test_two_draws_that_fall_close_do_not_make_a_third_a_difference():
    assert judged(1.4) == {}


def test_a_gap_beyond_all_draws_is_one():
    assert list(judged(100.0)) == [("", "y")]


def test_a_coin_that_fell_alike_twice_is_tossed_again():
    trial = Trial("", {})

    def varies(*draws):
        def ask(trials):
            return {one: shifted(draws[n % len(draws)]) for n, one in enumerate(trials)}

        return varying({trial: shifted(0)}, {trial: shifted(1)}, set(), Tolerance(), ask)

    assert varies(0, 0, 0, 1) == {("", "y")}
    assert not varies(0)
