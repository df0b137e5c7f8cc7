"""Slips by which a script loses a flag or a variable, and the forms that only look like them."""

import pytest

from swiftguard.shell.slips import find_slips


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("swift sft \\\n  --a 1 \\\n  # --b 2 \\\n  --max_length 9\n", ["line 3:", "a comment", "--max_length"]),
        ("swift sft \\\n#--b 2\n# why\n--max_length=9 --c 3", ["line 2:", "a comment", "--max_length and"]),
        ("swift sft --a 1 # small \\\n  --b 2\n", ["line 1:", "a comment", "--b"]),
        ("swift sft --a 1 \\ # small\n  --b 2\n", ["line 1:", "a space after", "--b"]),
        ("# it's SFT\nswift sft --a 1 \\ \n  --b 2\n", ["line 2:", "a space after", "--b"]),
        ("swift sft --a 1 \\\t\n  --b 2\n", ["a space after"]),
        ("swift sft --a 1 \\\u00a0\n  --b 2\n", ["a space after"]),
        ("swift sft --a 1 \\ \n", ["a space after"]),
        ("swift sft --a 1 \\\n\n  --b 2\n", ["line 2:", "an empty line", "--b"]),
        ("swift sft --system 'one\ntwo' \\\n  --a 1\n  --b 2\n", ["line 3:", "a missing backslash", "--b"]),
        ("NPROC_PER_NODE=2 \\\n# MAX_PIXELS=9 \\\nswift sft\n", ["line 2:", "a comment", "NPROC_PER_NODE"]),
        ("NPROC_PER_NODE=2 \\ \nswift sft\n", ["line 1:", "a space after", "NPROC_PER_NODE"]),
        ("MAX_PIXELS=9\nswift sft\n", ["line 1:", "export", "MAX_PIXELS"]),
        ("A=(1 2)\ncat <<EOF\nit's\nEOF\nswift sft\n --b 2\n", ["line 5:", "--b"]),
    ],
)
def test_a_slip_is_named_with_its_line(script, words):
    (slip,) = find_slips(script, {})
    assert [word for word in words if word not in slip] == [], slip


@pytest.mark.parametrize(
    "script",
    [
        "NPROC_PER_NODE=2 \\\nswift sft \\\n  --a 1 \\\n  --b '#2' \\\n  --c ${#x}\n",
        "swift sft \\\n  --a 1 \\\n  # --b 2 \\\n  # --c 3\necho done\n",
        "swift sft \\\n  --a 1 `# small` \\\n  --b 2\n",
        'args=(\n  --a 1  # it\'s (small)\n  # --b 2\n  --c $(nproc)\n)\nswift sft "${args[@]}"\n',
        'OPTIONS="\n  --a 1\n  --b 2\n"\nswift sft $OPTIONS\n',
        "cat <<-'END'\n  --a  the first\n\tEND\nswift sft\n",
        "case $1 in\n  --fast) x=1 ;;\n  --n=*) x=2 ;;\n  --a | --b) x=3 ;;\n  --c|--d) x=4 ;;\nesac\n",
        "# swift sft \\ \n#   --a 1\nswift sft --dataset my\\ data.jsonl\n",
        "MAX_PIXELS=9\nexport A MAX_PIXELS\nswift sft\n",
        "NPROC_PER_NODE=2\ntorchrun --nproc_per_node ${NPROC_PER_NODE} tune.py\n",
        "set -a\nMAX_PIXELS=9\nswift sft\n",
        "NNODES=2\nswift sft\n",
    ],
)
def test_a_sound_script_has_none(script):
    assert find_slips(script, {"NNODES": "1"}) == []
