import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.backends.known_failures import MAX_BYTES, explanation, read_known_failures
from harness.core.case import Case
from harness.core.errors import BadInput
from harness.core.findings import Failure, FailureKind, finding
from harness.core.platform import choose
from harness.judging.check import Check, load_check
from harness.judging.job import Job
from harness.judging.plan import CONTRACTS
from harness.ops import OPS
from reports.formats.findings import SourceLine
from tests.environment import ROOT

SAMPLE = (ROOT / "tests/data/known-format-1.toml").read_text(encoding="utf-8")
BUNDLED = sorted((ROOT / "harness/backends").rglob("*.toml"))


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("known") / "known.toml"

    def write_and_read(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_known_failures(path, CONTRACTS)

    return write_and_read


@pytest.mark.parametrize(
    ("case", "check", "platform", "covered"),
    [
        ("lens=3,pad=1,k:transposed", "strides", "rocm", True),
        ("lens=3,pad=1,all:head-gaps", "fuzz", "rocm", True),
        ("lens=3,pad=1,k:transposed", "strides", "cuda", False),
        ("lens=3,pad=1,k:transposed", "copies", "rocm", False),
        ("lens=3,pad=1,v:transposed", "strides", "rocm", False),
        ("lens=3,k:transposed", "strides", "rocm", False),
        ("lens=3,pad=1,dtype=f32,k:transposed", "strides", "rocm", False),
    ],
)
def test_an_entry_covers_only_what_it_names(case, check, platform, covered, read):
    op, (entry,) = OPS["kda_recurrent"], read(SAMPLE)
    assert (
        entry.covers(op, check, choose(platform, None, emulate=True), Case.parse(case, op))
        is covered
    )


@pytest.mark.parametrize("compiled", [True, False])
def test_an_entry_may_be_for_one_interpreter(compiled, read):
    op, source = OPS["gated_norm"], choose("cuda", None, emulate=True)
    (entry,) = read(f"[[failure]]\nop = '{op.name}'\nreason = 'x'\ncompiled = {compiled}".lower())
    case = Case.parse("tokens=5", op)
    covered = [entry.covers(op, "values", each, case) for each in (source.as_compiled(), source)]
    assert covered == [compiled, not compiled]


def test_an_entry_excuses_only_its_own_kind_and_message(read):
    (entry,) = read(SAMPLE)
    listed, other = (
        finding("exception/AssertionError", error=text) for text in ("assert k.stride(1)", "no")
    )
    assert entry.explains(Failure(listed, kind=FailureKind.REFUSAL))
    assert not entry.explains(Failure(listed, kind=FailureKind.WRONG))
    assert not entry.explains(Failure(other, kind=FailureKind.REFUSAL))


NAN = finding("value/nan", "out", only={"head": "1"})
LINE = SourceLine("kda.py", 7, "decode", "tl.load(slots + i)")
STRAY, RACE = finding("memory/outside", "slots", line=LINE), finding("memory/race", "state")


@pytest.mark.parametrize(
    ("keys", "findings", "excused"),
    [
        ("findings = [{ rule = 'value', symptom = 'nan | unwritten' }]", [NAN, RACE], True),
        ("findings = [{ rule = 'value', symptom = 'inexact' }]", [NAN], False),
        ("findings = [{ rule = 'value', argument = 'state' }]", [NAN], False),
        ("findings = [{ rule = 'value', details = { only = '*head*' } }]", [NAN], True),
        ("findings = [{ rule = 'value', details = { only = '*token*' } }]", [NAN], False),
        ("findings = [{ rule = 'value' }]", [NAN, STRAY], False),
        ("findings = [{ rule = 'value' }, { rule = 'memory' }]", [NAN, STRAY], True),
        (
            "findings = [{ rule = 'memory', function = 'decode', source = '*slots*' }]",
            [STRAY],
            True,
        ),
        ("findings = [{ rule = 'memory', function = 'prefill' }]", [STRAY], False),
        ("clues = [{ rule = 'memory', symptom = 'race' }]", [NAN, RACE], True),
        ("clues = [{ rule = 'memory' }]", [NAN, STRAY], False),
    ],
)
def test_an_entry_that_names_findings_excuses_only_those(keys, findings, excused, read):
    (entry,) = read(f"[[failure]]\nop = 'kda_recurrent'\nreason = 'why'\n{keys}")
    assert entry.explains(Failure(*findings)) is excused


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_it_reads_the_same_however_it_was_saved(encoding, read):
    assert read(SAMPLE.replace("\n", "\r\n").encode(encoding)) == read(SAMPLE)


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("format = 1", "format = 2", "reads format 1"),
        ("[[failure]]", "[failure]", r"Start each entry with \[\[failure\]\]"),
        ("[[failure]]", "[[failure]", "not valid TOML"),
        ("reason =", "reasn =", "entry 1: unknown key 'reasn'"),
        ("reason =", "# reason =", "missing required field `reason`"),
        ("kda_recurrent", "kda", "unknown operation"),
        ('"refusal"', '"crash"', "unknown kind"),
        ('"padding-rows"', "3", r"Expected `str`, got `int` - at `\$.when"),
        ('"padding-rows"', '"padding-row"', "Did you mean 'padding-rows'"),
        ("k:transposed", "k:transpose", "Did you mean 'k:transposed'"),
        ("dtype=f32", "dtyp=f32", "no case of kda_recurrent can match"),
        ("reason =", "findings = [{ rule = 'valu' }]\nreason =", "Did you mean 'value'"),
        ("reason =", "clues = [{ rule = 'memory', arg = 'x' }]\nreason =", "unknown field `arg`"),
        ("format = 1", "#" * MAX_BYTES, "larger than the limit"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_named(right, wrong, cause, read):
    with pytest.raises(BadInput, match=cause):
        read(SAMPLE.replace(right, wrong))


@given(st.integers(0, len(SAMPLE)), st.integers(0, 9), st.binary(max_size=6))
def test_any_damage_gives_entries_or_a_clear_error(read, start, length, junk):
    data = SAMPLE.encode()
    with contextlib.suppress(BadInput):
        assert all(entry.reason for entry in read(data[:start] + junk + data[start + length :]))


@pytest.mark.parametrize("path", BUNDLED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_bundled_entry_names_its_symptoms(path):
    entries = read_known_failures(path, CONTRACTS)
    assert entries
    for entry in entries:
        assert (bool(entry.findings), entry.message) == (True, ""), entry.source
        for pattern in entry.findings + entry.clues:
            places = {pattern.argument, pattern.function, pattern.source}
            assert "*" not in pattern.rule + pattern.symptom, entry.source
            assert places != {"*"} or pattern.details, entry.source
        # A device has no memory checker, so it gives none of that checker's findings or clues.
        if entry.emulated is not True:
            assert {p.rule for p in entry.findings} - {"memory", "compile"}, entry.source
            assert "memory" not in {p.rule for p in entry.clues}, entry.source


def test_a_case_that_meets_two_bugs_needs_an_entry_for_each_finding(read):
    entry = "[[failure]]\nop = 'kda_recurrent'\nreason = 'why'\nfindings = [{{ rule = '{}' }}]\n"
    value, copy, memory = entries = read("".join(map(entry.format, ["value", "copy", "memory"])))
    assert explanation(entries, Failure(NAN, RACE)) == [value]
    assert explanation(entries, Failure(STRAY, NAN, RACE)) == [value, memory]
    assert explanation([value, copy], Failure(STRAY, NAN)) == []
    assert explanation(entries, Failure(STRAY, NAN, kind=FailureKind.REFUSAL)) == []


def test_an_entry_with_no_findings_excuses_any_failure_of_its_kind(read):
    entries = read("[[failure]]\nop = 'kda_recurrent'\nreason = 'why'")
    assert explanation(entries, Failure(NAN, STRAY)) == entries


def test_a_listed_wrong_choice_does_not_hide_another(plan, tmp_path):
    def status(then):
        (tmp_path / "known.toml").write_text(
            "[[failure]]\nop = 'top_k_top_p'\nreason = 'why'\n"
            "findings = [{ rule = 'value', symptom = 'kept' }]"
        )
        (file := tmp_path / f"mine{len(then)}.py").write_text(
            "from harness import Backend\n"
            "backend = Backend('mine', known_failures='known.toml')\n"
            "@backend.implements('top_k_top_p')\n"
            f"def keep_all(logits, top_k, top_p, out):\n    out.copy_(logits)\n    {then}"
        )
        run, op = plan("--platform=rocm", "--emulate", "--backend", file), OPS["top_k_top_p"]
        return Job(run, "mine", op, load_check("values"), Case(op.typical)).run().status

    assert (status("pass"), status("out[-1, -1] += 1")) == ("known", "fail")


def test_an_entry_that_holds_only_sometimes_is_never_stale(backend_file, plan, tmp_path):
    def status(sometimes):
        (tmp_path / "known.toml").write_text(
            f'[[failure]]\nop = "gated_norm"\nreason = "why"\nsometimes = {sometimes}\n'
        )
        file = backend_file(arguments=", known_failures='known.toml'")
        run, op = plan("--platform=rocm", "--emulate", "--backend", file), OPS["gated_norm"]
        passes = Check("values", lambda *_: None, None)
        return Job(run, "mine", op, passes, Case(op.typical)).run().status

    assert (status("true"), status("false")) == ("pass", "fail")
