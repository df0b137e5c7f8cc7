"""The savers at 7B."""

import pytest

from examples.tiny import rig
from examples.tiny.rig import succeeded
from tests.cuda.scenarios import MODEL, trains_once
from tests.emulator import hollow
from tests.emulator.workspace import command
from tests.guard.checks import NOTE_THE_SAVERS, savers_used
from tests.real.checks import changed

pytestmark = [pytest.mark.trainer(env="vision"), pytest.mark.extended]


def test_a_row_of_32000_tokens_is_kept_on_24_gib(cards):
    workspace = cards(24)
    workspace.write_rows("rows.jsonl", [*hollow.uneven(3, 300, 1500), 32_003, 1000, 2000])  # the template takes 3 fewer
    recipe, steps = trains_once(workspace, *command(MODEL, "rows.jsonl", 1, 2))
    savers = ["activation_offload", "chunked_loss", "tiled_mlp"]
    assert (changed(recipe), steps) == (dict.fromkeys([*savers, "expandable_segments"], True), 3)
    alone = [*recipe["command"], "--output_dir", "alone", *NOTE_THE_SAVERS]
    used = savers_used(succeeded(workspace.plain(*alone, env=recipe["env"])))
    assert (used.pop(32_000), len(rig.logged_steps(workspace.folder / "alone"))) == (savers, 3)
    assert {name for own in used.values() for name in own} == {"chunked_loss"}, "short rows pay for no slow saver"
