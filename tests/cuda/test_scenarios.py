import pytest

from tests.cuda import scenarios

FOR_EVERY_COMMIT = (scenarios.lora_at_batch_2,)


def case(scenario):
    marks = () if scenario in FOR_EVERY_COMMIT else pytest.mark.extended
    return pytest.param(scenario, id=scenario.__name__, marks=marks)


@pytest.mark.trainer(env="vision")
@pytest.mark.parametrize("scenario", [case(scenario) for scenario in scenarios.ALL])
def test_on_the_emulated_card(scenario, cards):
    scenario(cards)
