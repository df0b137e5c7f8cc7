"""An option that says how to quantise, without the one that says to."""

import pytest

from swiftguard import frameworks
from swiftguard.core import Command


@pytest.mark.parametrize(
    ("line", "switch"),
    [
        ("swift sft --model m --quant_bits 4", "--quant_method bnb"),
        ("trl sft --bnb_4bit_quant_type nf4 --load_in_8bit false", "--load_in_4bit"),
        ("llamafactory-cli train --do_train --quantization_method bnb", "--quantization_bit 4"),
    ],
)
def test_it_gets_a_warning(line, switch):
    def warnings(words):
        return " ".join(frameworks.read(Command(tuple(words.split())), {}, 1, versions={}).job.warnings)

    assert "nothing is quantised" in warnings(line)
    assert "quantised" not in warnings(f"{line} {switch}")
