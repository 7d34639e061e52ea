"""What a job's lineage says, for jobs that run in this process."""

import argparse
import functools
import math
import pickle
import shutil

import pytest
import safetensors
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR
from torch.utils import data
from watching import mlp, train, unchanged, watched

import traindbg
from traindbg.adapters.torch.lineage.tuning import Tuning
from traindbg.lineage.entries import dataset_mark
from traindbg.lineage.listing import list_runs
from traindbg.runtime.lineage.values import Values
from traindbg.store.lineage import read_lineage


def table(rows=32):
    return data.TensorDataset(torch.rand(rows, 4), torch.rand(rows, 1))


def fit(loaders, loss=F.mse_loss, optimizer=torch.optim.SGD, after_epoch=lambda model: None):
    model = mlp()
    optimizer = optimizer(model.parameters())
    for loader in loaders:
        for x, y in loader:
            optimizer.zero_grad()
            loss(model(x), y).backward()
            optimizer.step()
        after_epoch(model)
    return model


@torch.no_grad()
def evaluate(model, loader):
    for x, _ in loader:
        model(x)


def lineage_of(job, folder):
    return read_lineage(unchanged(job, folder).run)


def graph_of(make_loader, folder):
    return lineage_of(lambda: fit([make_loader()]), folder).dataset_graph


def pick(values, names):
    return tuple(values[name] for name in names.split())


def test_settings_are_those_that_the_job_began_with(folder):
    def job():
        torch.manual_seed(7)
        model, loader = mlp(), data.DataLoader(table(), batch_size=8)
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.5}]
        optimizer = torch.optim.AdamW(groups, lr=0.01, weight_decay=0.2)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=4)
        next(iter(loader))
        for _ in range(3):
            for x, y in loader:
                optimizer.zero_grad()
                (loss := nn.L1Loss()(model(x), y)).backward()
                optimizer.step()
                schedule.step()
        evaluate(model, loader)
        return loss.item()

    outcome = watched(job, folder)
    found = read_lineage(outcome.run)
    settings = found.hyperparameters
    assert pick(settings, "optimizer learning_rate learning_rate.1 weight_decay") == ("AdamW", 0.01, 0.5, 0.2)
    assert pick(settings, "lr_schedule lr_schedule.total_iters loss_function") == ("LinearLR", 4, "L1Loss")
    assert pick(settings, "network model_size batch_size epoch train_dataset_count") == ("Sequential", 49, 8, 3, 32)
    assert (found.seed, found.metrics, found.eval_dataset_graph) == (7, {"loss": outcome.result}, None)
    assert found.packages["torch"] == torch.__version__ and found.hardware["cpu_count"] >= 1


def test_a_loss_inside_the_model_or_written_by_hand_is_named(folder):
    class Classifier(nn.Linear):
        def forward(self, x):
            return F.cross_entropy(super().forward(x), torch.zeros(len(x), dtype=torch.long))

    def margin_loss(output):
        return (1 - output).relu().mean()

    inside = lineage_of(lambda: train(Classifier(4, 3), [torch.rand(5, 4)], lambda loss: loss / 2), folder)
    by_hand = lineage_of(lambda: train(mlp(), [torch.rand(5, 4)], margin_loss), folder)
    assert pick(inside.hyperparameters, "loss_function batch_size") == ("cross_entropy", 5)
    assert by_hand.hyperparameters["loss_function"] == "margin_loss"


def test_loaders_of_one_dataset_are_told_apart(folder):
    def job():
        whole = table(40)
        training, test = (data.SubsetRandomSampler(rows) for rows in (range(30), range(30, 40)))
        evaluate_on_test = functools.partial(evaluate, loader=data.DataLoader(whole, 5, sampler=test))
        evaluate_on_test(mlp())
        list(data.DataLoader(whole, 40))  # Only for the data's mean.
        return fit((data.DataLoader(whole, 10, sampler=training) for _ in range(4)), after_epoch=evaluate_on_test)

    found = lineage_of(job, folder)
    assert (found.dataset_graph["batch_size"], found.eval_dataset_graph["batch_size"]) == (10, 5)
    assert pick(found.hyperparameters, "train_dataset_count test_dataset_count epoch") == (30, 10, 4)


class Compose:
    def __init__(self, *transforms):
        self.transforms = list(transforms)

    def __call__(self, x):
        return functools.reduce(lambda x, transform: transform(x), self.transforms, x)


class Noise:
    def __init__(self, scale):
        self.scale, self.size = scale, (8, 8)

    def __call__(self, x):
        return x + self.scale * torch.rand_like(x)


class Files(data.Dataset):
    def __init__(self, root, scale=0.1):
        self.root, self.api_key, self.rows = root, "s3cr3t-value", torch.ones(20, 4)
        self.transform = Compose(Noise(scale), functools.partial(torch.clamp, max=3), nn.Sequential(nn.Identity()))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.transform(self.rows[index]), torch.ones(1)


def test_graph_of_nested_datasets(folder):
    def loader():
        both = data.ConcatDataset([data.Subset(Files("/data/a"), range(4)), table(2)])
        sampler = data.WeightedRandomSampler([1, 1, 1, 1, 2, 2], 12)
        return data.DataLoader(both, batch_sampler=data.BatchSampler(sampler, 3, drop_last=True))

    graph = graph_of(loader, folder)
    assert pick(graph, "op_type batch_size") == ("DataLoader", 3)
    assert pick(graph["sampler"], "sampler_name drop_last") == ("BatchSampler", True)
    assert pick(graph["sampler"]["sampler"], "num_samples weights") == (12, [1, 1, 1, 1, 2, 2])
    (both,) = graph["children"]
    assert [pick(each, "op_type num_samples") for each in both["children"]] == [("Subset", 4), ("TensorDataset", 2)]
    assert both["children"][0]["children"] == [
        {
            "op_type": "Files",
            "num_samples": 20,
            "root": "/data/a",
            "api_key": "***",
            "rows": "float32[20, 4]",
            "operations": [
                {"tensor_op_name": "Noise", "scale": 0.1, "size": [8, 8]},
                {"tensor_op_name": "clamp", "max": 3},
                {"tensor_op_name": "Identity"},
            ],
            "children": [],
        }
    ]


def test_the_mark_follows_the_content_and_not_the_machine(folder):
    def mark(root, rank, scale):
        def loader():
            files = Files(root, scale)
            return data.DataLoader(files, 5, sampler=data.DistributedSampler(files, 2, rank))

        graph = graph_of(loader, folder)
        assert pick(graph["sampler"], "sampler_name num_replicas") == ("DistributedSampler", 2)
        return dataset_mark(graph)

    here, there = mark("/mnt/a/digits", 0, 0.1), mark("/home/b/digits/", 1, 0.1)
    assert here == there and here.isdecimal()
    assert len({here, mark("/mnt/a/digits", 0, 0.2), mark("/mnt/a/faces", 0, 0.1), dataset_mark(None)}) == 4


def test_reading_a_graph_runs_none_of_the_datasets_code(folder):
    calls = []

    class Stream(data.IterableDataset):
        def __init__(self):
            self.itself, self.source = self, (calls.append("drawn") for _ in range(1))

        def __iter__(self):
            yield from [(torch.rand(4), torch.rand(1))] * 4

        def __len__(self):
            calls.append("len")
            return 4

        def __repr__(self):
            return calls.append("repr")

        def __getattr__(self, name):
            calls.append(name)
            raise AttributeError(name)

    graph = graph_of(lambda: data.DataLoader(data.ChainDataset([Stream(), Stream()]), 2), folder)
    assert "sampler" not in graph and calls == []
    assert [each["op_type"] for each in graph["children"][0]["children"]] == ["Stream", "Stream"]


def test_logged_values(folder):
    def job():
        traindbg.log(width=8, accuracy=0.0, config={"norm": "layer", "hub_token": "s3cr3t"}, note=object())
        model = fit(
            [data.DataLoader(table(), 16)] * 2, after_epoch=lambda model: traindbg.log(accuracy=torch.tensor([0.5]))
        )
        traindbg.log(right=torch.tensor(3), loss=math.inf, weights=model[0].weight, api_key=1234)
        return model

    outcome = unchanged(job, folder)
    found = read_lineage(outcome.run)
    assert found.metrics == {"loss": math.inf, "accuracy": 0.5, "right": 3}
    assert found.user_defined == {
        "width": 8,
        "config.norm": "layer",
        "config.hub_token": "***",
        "note": "<object>",
        "weights": "<Parameter>",
        "api_key": "***",
    }
    assert outcome.steps_of("metric/accuracy", "scalars") == [0, 2, 4]
    assert outcome.alarms == []


def test_a_tensor_on_a_device_is_read_later_as_it_was(folder, monkeypatch):
    monkeypatch.setenv("TRAINDBG_LATE_ROWS", "1")

    def job():
        fit([data.DataLoader(table(), 16)])
        total = torch.tensor(2.0)
        traindbg.log(total=total)
        total.zero_()

    assert read_lineage(watched(job, folder).run).metrics["total"] == 2


def test_log_does_not_break_a_compiled_graph(folder):
    def step(x):
        traindbg.log(size=1)
        return x + 1

    def job():
        torch.compiler.reset()
        return torch.compile(step, fullgraph=True, backend="eager")(torch.ones(1))

    unchanged(job, folder)


def test_arguments_are_masked_and_all_patches_are_undone(folder):
    def patched():
        return argparse.ArgumentParser.parse_known_args, data.DataLoader.__iter__, safetensors.safe_open.__init__

    def job():
        parser = argparse.ArgumentParser()
        for name in ("--url", "--token", "--max-tokens"):
            parser.add_argument(name)
        pickle.dumps((torch.load, torch.save, load_file, save_file))
        return vars(parser.parse_args(["--url", "https://host/s3cr3t", "--token", "s3cr3t", "--max-tokens", "5"]))

    before = patched()
    assert lineage_of(job, folder).arguments == {"url": "https://host/***", "token": "***", "max_tokens": "5"}
    assert patched() == before


@pytest.mark.parametrize(("save", "load"), [(torch.save, torch.load), (save_file, load_file)])
def test_a_run_links_to_the_one_whose_checkpoint_it_loaded(folder, save, load):
    def job(source, target, rate):
        model = mlp()
        if source:
            model.load_state_dict(load(folder / source))
        train(model, [torch.rand(6, 4)] * 3, optimizer=torch.optim.SGD(model.parameters(), rate))
        save(model.state_dict(), folder / target)

    parent = watched(lambda: job(None, "model", 0.1), folder).run.path.name
    shutil.copy(folder / "model", folder / "copy")
    other = watched(lambda: job(None, "model", 0.2), folder).run.path.name  # The same path, and other weights.
    child = watched(lambda: job("copy", "tuned", 0.1), folder).run.path.name
    parents = {run["path"]: run["parents"] for run in list_runs(folder)}
    assert parents == {parent: [], other: [], child: [{"path": parent, "checkpoint": str(folder / "copy"), "step": 3}]}


def test_samples_and_our_own_files_are_no_checkpoints(folder):
    torch.save((torch.full((4,), math.nan), torch.ones(1)), folder / "sample.pt")

    class Samples(data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return torch.load(folder / "sample.pt")

    outcome = watched(lambda: fit([data.DataLoader(Samples(), 2)]), folder)
    found = read_lineage(outcome.run)
    assert outcome.fault.saved and found.checkpoints == []
    assert pick(found.hyperparameters, "optimizer epoch") == ("SGD", 1) and math.isnan(found.metrics["loss"])


def test_a_secret_beside_the_guilty_line_is_masked(folder):
    def loss(output):
        settings = {"api_key": "s3cr3t", "scale": 0.0}
        return (output * settings["scale"]).log().sum()

    fault = watched(lambda: train(mlp(), [torch.rand(6, 4)], loss), folder).fault
    assert '{"api_key": "***", "scale": 0.0}' in fault.source.text[1]


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (lambda optimizer: OneCycleLR(optimizer, [0.1, 0.2], total_steps=9), [0.1, 0.2]),
        (lambda optimizer: OneCycleLR(optimizer, 0.1, total_steps=9), [0.1, 0.1]),
        (lambda optimizer: CyclicLR(optimizer, [0.01, 0.02], 0.1), [0.01, 0.02]),
    ],
)
def test_a_schedule_that_overrides_the_rates_of_two_groups(folder, schedule, rates):
    def job():
        model = mlp()
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 7.0}]
        optimizer = torch.optim.SGD(groups, lr=5.0)
        schedule(optimizer)
        return train(model, [torch.ones(2, 4)], optimizer=optimizer)

    settings = lineage_of(job, folder).hyperparameters
    assert [settings.get(name) for name in ("learning_rate", "learning_rate.1")] == rates


def test_a_schedulers_milestones_may_be_anything_and_are_not_used_up():
    optimizer, tuning = torch.optim.SGD(mlp().parameters(), lr=0.1), Tuning(Values(set()))

    def noted(milestones):
        tuning.scheduler_made(argparse.Namespace(optimizer=optimizer, milestones=milestones))
        return tuning.of(optimizer)["lr_schedule.milestones"]

    noted(pending := map(int, ["30", "60"]))
    assert list(pending) == [30, 60]
    assert noted(torch.optim.lr_scheduler.MultiStepLR(optimizer, [30, 60]).milestones) == [30, 60]
    assert [noted(None), noted(5), noted(torch.tensor([30, 60]))] == [None, 5, None]
