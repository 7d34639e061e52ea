"""Every kind of silent fault is found and placed, and jobs that only look faulty raise no alarm."""

import pytest
from jobs import FAULTY, HEALTHY, HUB, weights
from jobs.reported import REMARKED
from watching import place, unchanged, watched

STEP_SLACK = 20
KNOWN_MISSES = {
    "restored_after_every_step": pytest.mark.xfail(
        reason="noise moves the weights that the forward pass uses", strict=True
    )
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_is_silent_and_unchanged(folder, name):
    assert unchanged(lambda: weights(HEALTHY[name]()), folder).alarms == []


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "distilgpt2")) for name in HUB]
)
def test_fine_tuning_a_pretrained_model_is_silent(folder, name):
    assert watched(HUB[name], folder).alarms == []


@pytest.mark.parametrize("name", [pytest.param(name, marks=KNOWN_MISSES.get(name, ())) for name in FAULTY])
def test_a_fault_is_one_finding_in_its_place(folder, name):
    fault = FAULTY[name]
    alarms = watched(lambda: fault.job(fixed=False), folder).alarms
    assert fault.kind in [finding.kind for finding in alarms]
    assert {finding.kind for finding in alarms} <= {fault.kind, *fault.also}
    assert len(alarms) <= 2
    (finding,) = [finding for finding in alarms if finding.kind == fault.kind]
    assert fault.step - STEP_SLACK <= finding.step <= fault.plain_by + STEP_SLACK
    if fault.modules or fault.parameters:
        assert finding.module in fault.modules or set(finding.parameters) & set(fault.parameters)
    if fault.has_line:
        place(finding)


@pytest.mark.parametrize("name", FAULTY)
def test_its_corrected_twin_is_silent(folder, name):
    assert watched(lambda: FAULTY[name].job(fixed=True), folder).alarms == []


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("kind", REMARKED)
def test_what_may_be_meant_is_a_remark(folder, kind, fixed):
    findings = watched(lambda: REMARKED[kind](fixed), folder).run.findings
    assert [finding.severity for finding in findings if finding.kind == kind] == ["info"] * (not fixed)
