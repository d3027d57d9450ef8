"""The report's HTML. It has no script and fetches nothing."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from paceline.runs.progress import COLUMNS
from paceline.runs.report.answer import Standing, answer
from paceline.runs.report.behaviour_section import what_it_does
from paceline.runs.report.chart import Band, chart, colour
from paceline.runs.report.estimates import FEWEST_SEEDS, interquartile_mean, margin_of, number
from paceline.runs.report.markup import (
    Html,
    charts,
    document,
    heading,
    joined,
    paragraph,
    scoped,
    strong,
    swatch,
    table,
)
from paceline.runs.report.past_run import PHASES, RETURN, STEPS, TEST_RETURN
from paceline.runs.report.settings import Setting

_DIAGNOSTICS = (
    *("EpLen", "TestEpLen", "Entropy", "KL", "ClipFrac", "ExplainedVar", "LossV", "AverageVVals"),
    *("GradNorm", "StepsPerSec"),
)
_MOST_EXPLAINED = 6  # settings whose policy is shown; a search may leave dozens
_HOW_COMPARED = (
    "Each seed's final policy and the rule played the same episodes, which had no part in "
    "training. The gain is the policy's mean return minus the rule's."
)
_ONE_SEED = (
    "With one seed, the interval is for that policy alone. Training again may give a better or a "
    "worse one."
)
_SEVERAL_SEEDS = (
    "With several seeds, the interval also covers how training varies, so with only two or three "
    "it is wide."
)
_NO_RULE = "To compare a run with the rule that you use today, train it with baseline=rule."
_HOW_SCORED = (
    "A seed's score is the mean of the last tenth of its returns. IQM is the interquartile mean "
    "over seeds, with its 95% interval. A difference is from the setting of that colour: the first "
    "that is scored alike on the same task. Where its interval includes 0, these seeds do not tell "
    "the two apart."
)
_TOO_FEW = f"An interval needs {FEWEST_SEEDS} seeds. Without one, a difference may be luck."
_HOW_DRAWN = (
    "A line is the mean over the seeds that were running at that point, and its band their range. "
    "Training explores, which costs some return. Evaluation takes the likeliest actions, unless "
    "sampled ones did clearly better."
)
_HOW_EXPLAINED = (
    "The likeliest action against the features that matter most, in steps from the end of "
    "training. A feature matters as much as the action changes when that feature alone is "
    "shuffled. A curve also holds the effects of other features that move with this one. The "
    "rule's curves come from the rule's own episodes."
)
_HOW_TIMED = (
    "Mean seconds a run. With actor processes, environment and acting are those of one actor, and "
    "overlap the trainer's learning and waiting."
)


def render(settings: list[Setting], faults: list[str]) -> tuple[str, str]:
    """The whole page, and its short form for a notebook."""
    logged = (name for setting in settings for run in setting.runs for name in run.columns)
    extra = [name for name in dict.fromkeys(logged) if name not in (*COLUMNS, TEST_RETURN)]
    of_env = [name for name in extra if name.startswith(("Info/", "Sum/"))]
    diagnostics = dict.fromkeys([*_DIAGNOSTICS, *(name for name in extra if name not in of_env)])
    standings = [Standing.of(setting) for setting in settings]
    answers = joined(*(_answer(settings, setting) for setting in settings), *map(paragraph, faults))
    against_rule, scores = _against_rule(settings, standings), _scores(settings)
    by_steps, by_time = _return_charts(settings, STEPS), _return_charts(settings, "Time")
    curves = [figure for pair in zip(by_steps, by_time, strict=True) for figure in pair]
    policies = [
        joined(heading(_name(settings, setting), level=3), what_it_does(setting, colour(index)))
        for index, setting in enumerate(settings[:_MOST_EXPLAINED])
    ]
    if len(settings) > _MOST_EXPLAINED:
        policies.append(paragraph("To see another setting's policy, name its folder first."))
    has_few_seeds = any(0 < len(setting.scores) < FEWEST_SEEDS for setting in settings)
    body = scoped(
        heading("Paceline report", level=1),
        answers,
        against_rule,
        _notes_on_rule(settings, standings),
        heading("Learning curves"),
        joined(charts(*curves), _note(_HOW_DRAWN))
        if curves
        else paragraph("No episode has ended yet."),
        scores,
        _note(f"{_HOW_SCORED} {_TOO_FEW}" if has_few_seeds else _HOW_SCORED),
        heading("What the policy does"),
        _note(_HOW_EXPLAINED),
        *policies,
        _section(settings, "Metrics of the environment", of_env),
        _section(settings, "Diagnostics", diagnostics),
        heading("Where the time went"),
        _times(settings),
        _note(_HOW_TIMED),
        heading("Options that differ"),
        _differences(settings),
        heading("Runs"),
        _runs(settings),
    )
    first_policy = joined(heading("What the policy does"), policies[0])
    short_form = scoped(answers, against_rule or scores, charts(*by_steps), first_policy)
    return document("Paceline report", body), short_form


def _answer(settings: list[Setting], setting: Setting) -> Html:
    return paragraph(strong(_name(settings, setting)), " ", answer(setting), kind="answer")


def _against_rule(settings: list[Setting], standings: list[Standing | None]) -> Html:
    rows = []
    for setting, standing in zip(settings, standings, strict=True):
        if standing:
            gains, (low, high) = standing.seed_gains, standing.interval
            reach = (high - low) / 2
            rows.append(
                [
                    _name(settings, setting),
                    number(standing.rule_mean + standing.gain, reach),
                    number(standing.rule_mean, reach),
                    _with_interval(standing.gain, reach, sign="+"),
                    f"{sum(gain > 0 for gain in gains)} of {len(gains)}",
                    number(min(gains), reach, sign="+"),
                    next(run.comparison.name for run in setting.runs if run.comparison),
                ]
            )
    header = ("Setting", "Policy", "Rule", "Gain (95%)", "Seeds ahead", "Worst seed", "Rule's name")
    return table(header, rows) if rows else Html()


def _notes_on_rule(settings: list[Setting], standings: list[Standing | None]) -> Html:
    seed_counts = {len(standing.seed_gains) for standing in standings if standing}
    notes = [_HOW_COMPARED] if seed_counts else []
    if 1 in seed_counts:
        notes.append(_ONE_SEED)
    if seed_counts - {1}:
        notes.append(_SEVERAL_SEEDS)
    if not any(run.comparison or run.is_served for setting in settings for run in setting.runs):
        notes.append(_NO_RULE)
    return _note(" ".join(notes)) if notes else Html()


def _return_charts(settings: list[Setting], x: str) -> list[str]:
    """Charts for each environment, since the returns of two have no common scale."""
    envs = dict.fromkeys(setting.env for setting in settings)
    figures = []
    for env in envs:
        shown = [setting if setting.env == env else None for setting in settings]
        for name, column in (("Evaluation return", TEST_RETURN), ("Return", RETURN)):
            title = f"{name} by {'steps' if x == STEPS else 'time'}"
            if len(envs) > 1:
                title += f": {env or 'served'}"
            levels = [_rule_level(setting, settings, column) for setting in shown]
            figures.append(_chart(shown, title, x, column, (460, 220), levels))
    return [figure for figure in figures if figure]


def _rule_level(setting: Setting | None, settings: list[Setting], column: str) -> float | None:
    """The rule's mean return, from all runs that measured this rule on this task."""
    if not (setting and setting.rule):
        return None
    alike = [peer for peer in settings if peer.rule == setting.rule and peer.has_task_of(setting)]
    means = [
        fmean(run.comparison.rule_returns)
        for peer in alike
        for run in peer.runs
        if run.comparison and (column == TEST_RETURN or not run.comparison.on_eval_env)
    ]
    return fmean(means) if means else None


def _chart(
    settings: Sequence[Setting | None],
    title: str,
    x: str,
    y: str,
    size: tuple[int, int],
    levels: Sequence[float | None] = (),
) -> str:
    bands = [
        Band.of(run.series(x, y) for run in setting.runs) if setting else None
        for setting in settings
    ]
    unit = "steps" if x == STEPS else "seconds"
    return chart(title, unit, bands, *size, levels) if any(bands) else ""


def _section(settings: list[Setting], title: str, columns: Iterable[str]) -> Html:
    figures = [_chart(settings, name, STEPS, name, (360, 190)) for name in columns]
    return joined(heading(title), charts(*figures, wide=False)) if any(figures) else Html()


def _scores(settings: list[Setting]) -> Html:
    header = ("Score (IQM)", "Difference", "Seeds", "Range", "Returns of")
    return _table(settings, header, [_score_cells(setting, settings) for setting in settings])


def _score_cells(setting: Setting, settings: list[Setting]) -> list[str]:
    """A setting's score, and its difference from the first setting with a comparable score."""
    if not (scores := setting.scores):
        return [""] * 5
    score, low, high = interquartile_mean(scores), min(scores), max(scores)
    first = next(peer for peer in settings if peer.scores and peer.is_scored_like(setting))
    difference = ""
    if first is not setting:
        gain = score - interquartile_mean(first.scores)
        text = _with_interval(gain, margin_of(scores, first.scores), sign="+")
        difference = joined(swatch(colour(settings.index(first))), text)
    return [
        _with_interval(score, margin_of(scores)),
        difference,
        str(len(scores)),
        f"{number(low, high - low)} to {number(high, high - low)}" if len(scores) > 1 else "",
        "evaluation" if setting.score_column == TEST_RETURN else "training",
    ]


def _with_interval(score: float, margin: float | None, sign: str = "") -> str:
    if margin is None:
        return f"{number(score, 0, sign)} (too few seeds)"
    value, low, high = (number(x, margin, sign) for x in (score, score - margin, score + margin))
    return f"{value} ({low} to {high})"


def _times(settings: list[Setting]) -> Html:
    timed = [[run.seconds for run in setting.runs if run.seconds] for setting in settings]
    means = [[fmean(run[phase] for run in runs) for phase in PHASES if runs] for runs in timed]
    longest = max((seconds for row in means for seconds in row), default=0) or 1
    rows: list[list[str]] = [
        [joined(swatch(colour(index), 6 * time / longest), f"{time:,.1f}") for time in row]
        or [""] * len(PHASES)
        for index, row in enumerate(means)
    ]
    return _table(settings, [phase.title() for phase in PHASES], rows)


def _differences(settings: list[Setting]) -> Html:
    if len(settings) == 1:
        return paragraph("None, but for the seed.")
    rows = [list(setting.options.values()) for setting in settings]
    return _table(settings, list(settings[0].options), rows)


def _runs(settings: list[Setting]) -> Html:
    rows = [
        [
            *(_total(setting, name) for name in (STEPS, "Time")),
            ", ".join(run.path.as_posix() for run in setting.runs),
        ]
        for setting in settings
    ]
    return _table(settings, ("Steps", "Seconds", "Folders"), rows)


def _total(setting: Setting, name: str) -> str:
    """The runs' mean last value in a column. Steps that differ by over 10% show as a range."""
    ends = [run.columns[name][-1] for run in setting.runs if len(run.columns[name])]
    if ends and name == STEPS and min(ends) < 0.9 * max(ends):
        return f"{min(ends):,.0f} to {max(ends):,.0f}"
    return f"{fmean(ends):,.0f}" if ends else ""


def _table(settings: list[Setting], header: Sequence[str], rows: Sequence[Sequence[str]]) -> Html:
    """A table with a row for each setting, and without its empty columns."""
    columns = [("Setting", *(_name(settings, setting) for setting in settings))]
    columns += [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    names, *lines = zip(*columns, strict=True)
    return table(names, lines)


def _name(settings: list[Setting], setting: Setting) -> Html:
    return joined(swatch(colour(settings.index(setting))), setting.label)


def _note(text: str) -> Html:
    return paragraph(text, kind="note")
