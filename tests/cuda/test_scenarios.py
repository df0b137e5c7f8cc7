import pytest

from tests.cuda import scenarios


@pytest.mark.trainer(env="vision")
@pytest.mark.parametrize("scenario", scenarios.ALL, ids=lambda scenario: scenario.__name__)
def test_on_the_emulated_card(scenario, cards):
    scenario(cards)
