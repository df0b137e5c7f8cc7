from swiftguard.core import Mode, Outcome, Policy, Trial
from swiftguard.run.resolved import resolve
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.runtime.shared.protocol import Check
from tests.search.simulation import job_of


def test_a_later_launch_overrules_a_saver_only_by_a_comparison():
    allowed = {"chunked_loss": "", "attention": ""}
    refused = {"chunked_loss": "it changes the gradient", "attention": "it is not eager"}
    checks = [Check("scaled", True, savers=own, differences={"chunked_loss": 0.5}) for own in (allowed, refused)]
    outcomes = [Outcome(Trial(Mode.SURVEY, Settings()), number, check=own) for number, own in enumerate(checks, 1)]
    fixed = resolve(job_of(Settings(), offers=allowed), Policy(), outcomes, Settings(), None).job.fixed
    assert (fixed.get("chunked_loss"), fixed.get("attention")) == ("it changes the gradient", None)


def test_the_launch_that_could_compare_more_gives_the_recipe_its_figures():
    short = Check("scaled", True, savers={"packing": "it could not be checked"})
    roomy = Check("scaled", True, savers={"packing": ""}, differences={"packing": 0.0})
    outcomes = [Outcome(Trial(Mode.SURVEY, Settings()), at, check=own) for at, own in enumerate((short, roomy), 1)]
    assert resolve(job_of(Settings()), Policy(), outcomes, Settings(), None).check == roomy
