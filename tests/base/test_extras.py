import sys

import pytest

import neurobench_temporal as ntb


def test_missing_extra_gives_the_install_command():
    with pytest.raises(ntb.UserError, match=r'needs absent .* pip install "\.\[audio\]"'):
        ntb.import_extra("absent.part", "audio")


@pytest.mark.parametrize("error", ["RuntimeError", "OSError", "ImportError", "AttributeError"])
def test_extra_that_fails_to_import_gives_the_cause_and_remedy(cli, tmp_path, monkeypatch, error):
    (tmp_path / "tonic.py").write_text(f"raise {error}('built for another PyTorch')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("tonic", "tonic.io"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    run = cli("run --task n-mnist --data-dir .")
    assert run.exit_code == 2
    assert f"tonic is installed, but fails to import ({error}: built for" in run.stderr
    assert "Reinstall it" in run.stderr
