import re

from robustbench_nas.core.records import Failure
from robustbench_nas.core.results import Epoch, ModelResult, ResultWarning
from tests.reporting.runs import span

DIVERGED = Failure(cause="diverged", message="the loss is NaN")


def ranks(run):
    return [(entry.network, entry.rank_range) for entry in run.report().leaderboard[0].rows]


def test_a_model_in_two_tables_is_listed_once_with_its_worst_case_per_image(run):
    run.table(run.row("twice", {"A": span(80)}), run.row("once", {"A": span(75)}), name="first")
    run.table(run.row("twice", {"B": span(20, 100)}), name="second")
    once, twice = run.report().leaderboard[0].rows
    assert (once.network, once.worst_case.mean) == ("once", 0.75)
    assert (twice.worst_case.mean, twice.attacks, twice.tables) == (0.6, ("A", "B"), ("first", "second"))
    assert "A on every row; B on some" in run.screen()


def test_rows_with_no_attack_in_common_say_so(run):
    run.table(run.row("a", {"A": span(80)}), run.row("b", {"B": span(75)}))
    assert "don't compare like with like" in run.screen(width=200)


def test_unlike_settings_are_never_ranked_together(run):
    changes = [{}, {"eps": 0.031}, {"eps": 8 / 255}, {"dataset": "mnist"}, {"test_set": "half"}]
    run.table(*(run.row("net", {"A": span(50)}, **change) for change in changes))
    assert [len(ranking.rows) for ranking in run.report().leaderboard] == [1] * 5


def test_the_same_gap_is_a_tie_or_not_by_which_images_differ(run):
    run.table(
        run.row("top", {"A": span(90)}),
        run.row("nested", {"A": span(80)}),
        run.row("scattered", {"A": span(30, 100)}),
    )
    assert ranks(run) == [("top", (1, 1)), ("nested", (2, 3)), ("scattered", (2, 3))]
    assert re.findall(r"^([\d–]+) +(?:top|nested)", run.screen(), re.M) == ["1", "2–3"]


def test_ties_do_not_chain(run):
    run.table(*(run.row(f"n{correct}", {"A": span(correct)}) for correct in (90, 86, 82)))
    assert ranks(run) == [("n90", (1, 2)), ("n86", (1, 3)), ("n82", (2, 3))]


def test_a_noisy_leader_does_not_tie_rows_that_differ(run):
    noisy = run.row("noisy", {"A": span(99)}, {"A": span(61)})
    run.table(noisy, run.row("good", {"A": span(70)}), run.row("bad", {"A": span(10)}))
    assert ranks(run) == [("noisy", (1, 3)), ("good", (1, 2)), ("bad", (2, 3))]


def test_a_row_that_lacks_an_attack_is_listed_without_rank_or_worst_case(run):
    run.table(run.row("lacking", {"A": span(99), "B": None}), run.row("whole", {"A": span(9), "B": span(9)}))
    assert ranks(run) == [("whole", (1, 1)), ("lacking", None)]
    files = run.files()
    assert all("99" not in files[f"leaderboard.{suffix}"] for suffix in ("md", "tex", "csv"))
    assert "not run" in files["leaderboard.md"]


def test_a_row_that_faced_no_attack_has_no_rank(run):
    run.table(run.row("untested", {}), run.row("tested", {"A": span(9)}))
    assert ranks(run) == [("tested", (1, 1)), ("untested", None)]


def test_only_seeds_that_faced_every_attack_count(run):
    whole, lacking = {"A": span(90), "B": span(40)}, {"A": span(90), "B": None}
    run.table(run.row("net", whole, lacking, {"model": DIVERGED, "clean": None, "A": None, "B": None}))
    (entry,) = run.report().leaderboard[0].rows
    assert (entry.rank_range, entry.worst_case.mean) == ((1, 1), 0.4)
    assert [gap.status for gap in entry.worst_case.missing] == ["not run", "diverged"]
    assert "40.0 (1/3)" in run.screen()


def test_warnings_from_every_stage_reach_the_entry(run):
    def warning(code):
        return [ResultWarning(code=code, message=f"about {code}")]

    seed = {
        "model": ModelResult(parameters=1, warnings=warning("collapse")),
        "PGD": run.outcome(span(90), "iterative", warning("nan")),
    }
    run.table(run.row("net", seed), name="first")
    run.table(run.row("net", {"FGSM": run.outcome(span(40), "one-step")}), name="second")
    report = run.report()
    assert {w.code for w in report.leaderboard[0].rows[0].warnings} == {"collapse", "nan", "one-step-wins"}
    for table in report.tables:
        assert {w.code for w in table.rows[0].warnings} == {"collapse", "one-step-wins"}


def test_one_model_attacked_with_two_seeds_is_one_sample(run):
    row = run.row("given", {"A": span(80)}, {"A": span(10, 90)})
    first, second = row.runs
    run.table(row.model_copy(update={"runs": (first, second.model_copy(update={"model": first.model}))}))
    worst_case = run.report().leaderboard[0].rows[0].worst_case
    assert (worst_case.mean, worst_case.seeds) == (0.7, 1)


def test_a_training_whose_own_check_was_fooled_is_marked_unless_it_is_attacked_at_another_eps(run):
    model = ModelResult(parameters=1, epochs=[Epoch(loss=0.1, clean=0.9, robust=0.8)], kept_epoch=1)
    sound, fooled, apart = (
        run.row(name, {"model": model, "A": span(left)}) for name, left in (("a", 60), ("b", 40), ("c", 10))
    )
    run.table(sound, fooled, apart.model_copy(update={"training_eps": 0.1}))
    codes = [[warning.code for warning in row.warnings] for row in run.report().leaderboard[0].rows]
    assert codes == [[], ["training-check-weak"], []]


def test_a_seed_that_only_one_table_has_does_not_flatter_the_worst_case(run):
    run.table(run.row("net", {"strong": span(20)}), name="first")
    run.table(run.row("net", {"weak": span(90)}, {"weak": span(80)}), name="second")
    (entry,) = run.report().leaderboard[0].rows
    assert (entry.worst_case.by_seed, entry.worst_case.planned, entry.clean.seeds) == ({0: 0.2}, 2, 2)
