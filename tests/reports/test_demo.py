"""What the demo does only where there is a second core."""

import pytest

from lumen_id.reports._demo_rehearsal import rehearse_control, rehearse_diagnosis


@pytest.mark.parametrize("rehearse", [rehearse_diagnosis, rehearse_control])
def test_a_rehearsal_runs_without_a_warning(rehearse, caplog):
    rehearse()
    assert not [record.message for record in caplog.records if record.levelname == "WARNING"]
