"""What a killed swiftguard leaves behind."""

from tests.fakes.machine import wait_until


def test_the_next_start_tidies_after_a_dead_run_but_not_a_living_one(machine):
    def leftovers():
        patterns = ("swiftguard-*", "work/.swiftguard/runs/*/scratch-*")
        return [len(list(machine.folder.parent.glob(pattern))) for pattern in patterns]

    machine.workload(fault="pause")
    machine.write("t.sh", "swift sft --model m\n")
    process = machine.start("search --no-rehearse sh t.sh")
    machine.wait_for_pause()
    machine.workload()
    (machine.folder.parent / "swiftguard-of-the-user").mkdir()
    another = "--no-rehearse swift sft --model another"
    assert (machine.guard(another).returncode, leftovers()) == (0, [2, 1])

    process.kill()
    process.communicate()
    wait_until(lambda: not machine.processes())

    assert (machine.guard(another).returncode, leftovers()) == (0, [1, 0])
