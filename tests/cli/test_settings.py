"""Mistakes are refused before any work, with the nearest match."""

import pytest
from support import python

from safetrain.cli.compose import catalogue, compose
from safetrain.cli.main import main
from safetrain.cli.schema import check_components

CONFIGS = sorted(set(catalogue()[""]) - {"base"})


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("--config-name edgeai_mbv3lit", "did you mean `edgeai_mbv3lite`"),
        ("model=mbv3lite_smal", "did you mean `mbv3lite_small`"),
        ("trainer.max_step=3", "did you mean `trainer.max_steps`"),
        ("+trainer.max_step=3", "did you mean `trainer.max_steps`"),
        ("data.batchsize=3", "did you mean `data.batch_size`"),
        ("optimizer.lrr=3", "did you mean `optimizer.lr`"),
        ("as_reportd=true", "did you mean `as_reported`"),
        ("model.variant=larg", "did you mean `large`"),
        ("trainer.max_epochs=abc", "`trainer.max_epochs` cannot be `abc`"),
        ("as_reported=ture", "`as_reported` cannot be `ture`"),
        ("optimizer._target_=torch.optim.SDG", "cannot be imported"),
        ("optimizer.lr=0.1,0.2", "add --multirun"),
        ("data.root=nowhere", "not a folder"),
        ("demo=false", "needs data.root"),
        ("optimizer._target_=apex.optimizers.FusedSGD", "fused=true"),
        ("optimizer._target_=apex.amp.initialize", "trainer.precision=16-mixed"),
        ("trainer.strategy={_target_:apex.parallel.DistributedDataParallel}", "trainer.devices=N"),
        ("trainer.opt_level=O2", "trainer.precision=16-mixed"),
    ],
)
def test_a_mistake_is_named(arguments, advice, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["fit", "--config-name", "edgeai_mbv3lite", *arguments.split()]) == 2
    assert advice in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("demo", ["true", "false"])
@pytest.mark.parametrize("name", CONFIGS)
def test_every_config_fits_its_targets(name, demo):
    config = compose(name, [f"demo={demo}"])
    check_components(config)
    assert {"seed", "output_dir", "as_reported"} <= set(config) and {"root", "batch_size"} <= set(config.data)


@pytest.mark.parametrize("save", [lambda text: text, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_a_users_config_wins_over_ours(save, tmp_path):
    (tmp_path / "optimizer").mkdir()
    (tmp_path / "optimizer/sgd.yaml").write_text(save("_target_: torch.optim.Adam\n_partial_: true\nlr: 1\n"))
    (tmp_path / "mine.yaml").write_text(save("defaults: [edgeai_mbv3lite, _self_]\nseed: 7\n"))
    config = compose("mine", [], tmp_path)
    assert (config.seed, config.optimizer._target_) == (7, "torch.optim.Adam")


@pytest.mark.parametrize(
    ("line", "advice"),
    [("sead: 7", "did you mean `seed`"), ("seed: '7'", "it takes int"), ("trainer:", "nothing under it")],
)
def test_a_mistake_in_a_file_is_refused(line, advice, tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text(f"defaults: [edgeai_mbv3lite, _self_]\n{line}\n")
    assert main(["fit", "--config-dir", str(tmp_path), "--config-name", "mine"]) == 2
    assert advice in capsys.readouterr().err


@pytest.mark.parametrize("arguments", ["--help", "--version", "list", "explain ST101", "fit --help", "check --help"])
def test_quick_answers_import_no_torch(arguments):
    output = python("-X", "importtime", "-m", "safetrain", *arguments.split()).stdout
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines() if line.startswith("import time")}
    assert "safetrain.cli.main" in imported and "torch" not in imported
