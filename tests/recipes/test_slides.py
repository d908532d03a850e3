import math
import re

import torch

from collatekit import check_invariance
from recipes import slides


def test_a_patients_risk_is_the_same_alone_with_clinical_data_or_without():
    samples = slides.make_samples(6)
    assert 0 < sum("clinical" in sample for sample in samples) < 6
    report = check_invariance(slides.Model(), samples, slides.COLLATE)
    assert report.ok, report


def test_the_cox_loss_and_the_concordance_on_three_patients():
    risk, time = torch.tensor([1.0, 2.0, 4.0]).log(), torch.tensor([3.0, 1.0, 2.0])
    died = torch.tensor([False, True, True])
    assert math.isclose(
        slides.cox_loss(risk, time, died), -math.log(2 / 7 * 4 / 5) / 2, rel_tol=1e-6
    )
    assert math.isclose(slides.concordance(risk, time, died), 2 / 3, rel_tol=1e-6)
    assert slides.cox_loss(risk, time, died & False) == 0


def test_it_learns_more_than_the_clinical_data_alone_could_tell(capsys):
    slides.main()
    assert float(re.search(r"concordance ([\d.]+)", capsys.readouterr().out)[1]) > 0.72
