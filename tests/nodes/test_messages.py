"""What a node accepts from the store, and what it makes of the others' words."""

import json
from dataclasses import replace
from functools import partial

import pytest

from swiftguard.core import GIB, Failure, Kind, Mode, Outcome, Policy, Status, Trial, Verdict
from swiftguard.nodes import messages, terms
from swiftguard.nodes.messages import Beat, Report, Said
from swiftguard.nodes.peers import Peers, _Peer
from swiftguard.run import pooling
from swiftguard.run.resolved import ResolvedJob
from swiftguard.run.several_nodes import SeveralNodes
from swiftguard.run.team import Disagreement
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.runtime.shared.protocol import Parts, Row, Split, Survey
from tests.search.executor import search
from tests.search.simulation import World, job_of

SETTINGS = Settings(batch_size=8)
RAN = Outcome(Trial(Mode.REAL, SETTINGS), 1)
OOM = Failure(Kind.GPU_OOM)
WORD = Said("token", 1, report=Report(False, failure=OOM, settled=SETTINGS))


def edited(**values):
    word = json.loads(messages.write(WORD))
    return json.dumps({**word, "report": word["report"] | values})


def test_a_word_arrives_as_it_was_sent():
    assert messages.read(Said, messages.write(WORD)) == messages.read(Said, edited()) == WORD


@pytest.mark.parametrize(
    "text",
    [None, "", "null", "[]", "{", "[" * 100_000, "\x80\x04.", messages.write(Beat("token", 1, 1)),
     edited() + " " * messages.MOST_BYTES, edited(argv=["rm"]), edited(peak="1"), edited(peak=1 << 70),
     edited(peak=True), edited(seconds=float("nan")), edited(training=None), edited(unprobed="\x1b[2J"),
     edited(unprobed="x" * 501), edited(failure={"kind": "gpu_oom"}), edited(parts=[[]])],
    ids=range(19),
)  # fmt: skip
def test_anything_else_is_refused(text):
    assert messages.read(Said, text) is None


def test_only_a_living_node_is_heard_and_only_in_the_right_round():
    peer, note = _Peer(), partial(Peers._note, own_token="mine", now=0)
    for count in (6, 7, 7):
        note(peer, Beat("earlier", count, 1, greeted=("another",)), {1: replace(WORD, token="earlier")})
    assert (peer.token, peer.said) == (None, {})
    note(peer, Beat("token", 1, 1), {1: None})
    note(peer, Beat("token", 2, 1, greeted=("mine",)), {1: WORD, 2: WORD})
    assert peer.said == {1: WORD}
    note(peer, Beat("earlier", 8, 1, exit_code=0), {1: None})
    assert peer.beat == Beat("token", 2, 1, greeted=("mine",))


def test_no_text_of_the_data_or_secret_is_sent():
    rows = (Row(0, 9, text="private words"),)
    survey = Survey(Split(1, {1: (rows,)}, rows, rows), None, Parts(weights=GIB))
    failed = replace(RAN, failure=Failure(Kind.OTHER_ERROR, message="bad hf_secret"), survey=survey)
    report = pooling.report_of(failed, lambda text: text.replace("hf_secret", "***"), is_probed=True)
    text = messages.write(Said("token", 1, report=report))
    assert "private" not in text
    assert "hf_secret" not in text
    assert messages.read(Said, text).report.parts == survey.parts


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (Report(False, True, failure=Failure(Kind.OTHER_ERROR)), Report(False, True, True, OOM), 1),
        (Report(False, True, True, Failure(Kind.KILLED)), Report(False, True, failure=Failure(Kind.OTHER_ERROR)), 1),
        (Report(False, True), Report(False, True, True, Failure(Kind.KILLED)), None),  # a trial that ran long enough
        (Report(False), Report(False, True, failure=Failure(Kind.OTHER_ERROR)), 1),
    ],
)
def test_the_cause_is_told_from_its_consequences(first, second, cause):
    assert pooling.first_to_fail([first, second]) == cause


def test_another_nodes_rescues_settle_only_what_this_one_allows():
    claimed = Settings(batch_size=2, grad_accum=99, max_length=5, zero_stage=3, checkpointing=True, chunked_loss=True)
    reports = [Report(False), Report(False, settled=claimed)]
    settled = pooling.pooled(RAN, 0, reports, lambda name: name != "checkpointing").settled
    assert settled == replace(SETTINGS.with_batch(2), chunked_loss=True)
    assert pooling.pooled(RAN, 0, reports, lambda _: False).settled is None


def test_no_nodes_terms_loosen_anothers():
    job = job_of(SETTINGS)
    own = Policy(keep=("batch_size",), max_data_loss=0.01, max_token_loss=0.02, asks_first=True)
    loose = Policy(keep=("offload", "unknown"), max_data_loss=1, min_length=1, min_pixels=1, headroom=0, max_trials=99)
    joint = terms.strictest(job, own, [terms.terms_of(job, loose), terms.terms_of(job, own)])[1]
    assert joint == replace(own, keep=("batch_size", "offload"))


class Yes:
    """Other nodes, or a forger in their place, that agree to anything."""

    count = 2

    def gather(self, wait, seconds, **word):
        return [Said("token", 1, **word)] * 2


def test_a_forged_count_of_the_rows_does_not_get_past_the_loss_budget():
    job, policy = job_of(Settings(batch_size=1, checkpointing=True)), Policy(train=False)
    forged = search(World(job, [600] * 99 + [100_000]), policy)
    assert forged.verdict.loss.rows == 1

    def agree(own):
        outcomes = [
            replace(outcome, survey=own.survey(outcome.trial.settings, outcome.launch).survey)
            if outcome.survey
            else outcome
            for outcome in forged.outcomes
        ]
        verdict = Verdict(Status.FITS, forged.verdict.settings)
        SeveralNodes(Yes(), None, None).agree(verdict, ResolvedJob(job, job.settings, 1), policy, outcomes)

    agree(World(job, [600] * 99 + [100_000]))
    with pytest.raises(Disagreement):
        agree(World(job, [600] * 50 + [100_000] * 50))
