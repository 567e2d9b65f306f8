"""Apart from the tests that install these CRDs, which keep them for a whole module."""

from lab import kubectl


def test_without_volcano_a_job_is_refused(oarlock, lab):
    assert "volcano.sh" not in kubectl("get", "crds")
    lab.configure('gang_scheduler = "volcano"')
    refusal = oarlock("submit", "--runtime", "prod", "--", "true", status=2).stderr
    assert "no PodGroup (scheduling.volcano.sh/v1beta1): its CRD is not installed" in refusal
    assert oarlock.json("list") == []
    assert "CRD is not installed" in oarlock("doctor", status=1).stdout


def test_without_the_operator_a_job_fails_and_says_why(oarlock, lab):
    lab.configure('operator = "kubeflow"\ngang_scheduler = "none"')
    job = lab.wait(lab.submit("true", framework="pytorch"))
    assert (job.status, "its CRD is not installed" in job.reason) == ("failed", True)
    assert "no PyTorchJob" in oarlock("doctor", status=1).stdout
